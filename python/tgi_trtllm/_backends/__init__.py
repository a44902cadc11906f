"""The backends. Each is a package whose `BACKEND` is its `record.Backend`.

Code outside a backend asks that record what the backend can do, and never tests its name.
"""
