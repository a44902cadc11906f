"""What the user can ask for, whether by a flag, a variable or a keyword."""

from tgi_trtllm._options.backend import BackendName, BackendOptions
from tgi_trtllm._options.flag import Flag, checked, flag_name, flags_of
from tgi_trtllm._options.images import ImageOptions
from tgi_trtllm._options.model import ModelOptions
from tgi_trtllm._options.runtime import (
    BACKEND_FLAGS,
    LORA_FLAGS,
    RUNTIME_FLAGS,
    BackendChoice,
    EngineOptions,
    RuntimeOptions,
)

__all__ = [
    "BACKEND_FLAGS",
    "LORA_FLAGS",
    "RUNTIME_FLAGS",
    "BackendChoice",
    "BackendName",
    "BackendOptions",
    "EngineOptions",
    "Flag",
    "ImageOptions",
    "ModelOptions",
    "RuntimeOptions",
    "checked",
    "flag_name",
    "flags_of",
]
