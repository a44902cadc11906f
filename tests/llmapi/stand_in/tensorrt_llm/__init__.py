"""A stand-in for NVIDIA's package, for tests only. It is never shipped.

It has the names that tgi-trtllm uses, with the behaviour and the traps that NVIDIA's source shows,
and draws its tokens from the embedded engine. `tests/llmapi/check_source.py` compares the names
with that source. Modules whose names begin with `_stand_in` have no counterpart there.
"""

from tensorrt_llm._stand_in_release import VERSION, record

record("import")
print(f"[TensorRT-LLM] TensorRT LLM version: {VERSION} (stand-in)", flush=True)
