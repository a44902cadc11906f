"""What `batch` and `capture` share.

`job` takes the rows of an `input` through an engine here or on Ray `replicas`, and passes over
those whose results are stored. `settings` says whether stored results may be kept at all.
"""
