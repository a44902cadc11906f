"""Regular expressions with intersection and complement, which `pattern`, `not` and lookaheads need.

Nothing here backtracks, so no pattern can hold the GIL for long.
"""
