"""TensorRT-LLM's Python `LLM` API, which runs a checkpoint with no engine.

Before the port opens, `library` finds out what the installed release offers, and `arguments`,
`speculation`, `grammars` and `sampler` decide what to ask of it. After that, `request_loop` gives
each request a `generation`.
"""
