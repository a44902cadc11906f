"""What the user can ask for, whether by a flag, a variable or a keyword."""

from tgi_trtllm._options.backend import BackendName, BackendOptions
from tgi_trtllm._options.model import ModelOptions
from tgi_trtllm._options.runtime import (
    BACKEND_FLAGS,
    BACKENDS,
    DTYPES,
    LARGEST_COUNT,
    RuntimeOptions,
    flag_name,
)

__all__ = [
    "BACKENDS",
    "BACKEND_FLAGS",
    "DTYPES",
    "LARGEST_COUNT",
    "BackendName",
    "BackendOptions",
    "ModelOptions",
    "RuntimeOptions",
    "flag_name",
]
