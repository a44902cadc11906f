"""TensorRT-LLM's C++ Executor. Python starts it; `backends/trtllm` then serves without Python."""
