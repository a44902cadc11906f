"""Serve large language models with TGI's and OpenAI's APIs."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = ["LLM", "Chunk", "Output", "Result", "SamplingParams", "ToolCall", "UserError", "capture"]

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "LLM": "_offline.llm",
    "Chunk": "_offline.results",
    "Output": "_offline.results",
    "Result": "_offline.results",
    "SamplingParams": "_offline.params",
    "ToolCall": "_offline.results",
    "UserError": "_errors",
    "capture": "_capture.api",
}

if TYPE_CHECKING:
    from tgi_trtllm._capture.api import capture
    from tgi_trtllm._errors import UserError
    from tgi_trtllm._offline.llm import LLM
    from tgi_trtllm._offline.params import SamplingParams
    from tgi_trtllm._offline.results import Chunk, Output, Result, ToolCall
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
