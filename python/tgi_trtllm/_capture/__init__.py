"""Saves a model's hidden states as the samples that draft trainers read.

`job` takes `rows` through a backend (`readers`) into one of the `stores`, in one of the `formats`.
"""
