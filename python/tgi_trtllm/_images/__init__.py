"""From an image's file to a model's inputs, for any backend.

`loader` caches what `workers` return. Those are processes, whose program is `helper`: it runs
`decoding` and then `processor`.
"""
