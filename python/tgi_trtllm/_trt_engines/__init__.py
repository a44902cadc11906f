"""TensorRT-LLM engines: finding, reading, checking and building them.

Nothing here imports TensorRT-LLM but `build_worker`, which runs in a process of its own.
"""
