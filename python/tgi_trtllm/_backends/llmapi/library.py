"""The installed TensorRT-LLM. Releases differ, so it is asked what it has, not what it is."""

import inspect
import os
import re
import sys
from dataclasses import dataclass, fields
from importlib import import_module
from types import ModuleType
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._trt_engines.release import installed_version

OLDEST_RELEASE = (1, 2)
# NVIDIA mended it in April 2026: in 1.2.1, and among 1.3's candidates.
_SPOILS_CACHE = re.compile(r"1\.2\.0|1\.3\.0rc(\d|1[01])(?!\d)")


@dataclass(frozen=True)
class Library:
    version: str
    api: Any
    """The module `tensorrt_llm.llmapi`."""

    def takes(self, argument: str, configuration: str = "TorchLlmArgs") -> bool:
        return argument in getattr(self.api, configuration).model_fields

    def samples_with(self, parameter: str) -> bool:
        return any(field.name == parameter for field in fields(self.api.SamplingParams))

    def load(self, **arguments: Any) -> Any:
        """Makes an `LLM`. Its MPI workers would run the main script again, as a script with no
        `__main__` guard does not expect, so they are shown an empty one."""
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            return self.api.LLM(**arguments)
        finally:
            sys.modules["__main__"] = main

    @property
    def has_two_samplers(self) -> bool:
        """Until late in 1.3, a C++ sampler did what the PyTorch one silently left out."""
        return self.takes("sampler_type")

    @property
    def has_priorities(self) -> bool:
        """Earlier releases give every request the same."""
        is_taken = "priority" in inspect.signature(self.api.LLM.generate_async).parameters
        return is_taken and self.takes("waiting_queue_policy", "SchedulerConfig")

    @property
    def scores_prompts(self) -> bool:
        """Earlier releases give each position's likeliest tokens, and not the prompt's own."""
        return not self.has_two_samplers and self.samples_with("prompt_logprobs_simple_format")


def caches_unread_prompts(version: str) -> bool:
    """Whether a request that is aborted between two chunks leaves all of its prompt's blocks for
    reuse, also those never written. Only the version tells."""
    return bool(_SPOILS_CACHE.match(version))


def is_too_old(version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_RELEASE


def require_release() -> str:
    version = installed_version()
    oldest = ".".join(map(str, OLDEST_RELEASE))
    if version is None or is_too_old(version):
        found = f"{version} is installed" if version else "it is not installed"
        raise UserError(
            f"--backend llmapi needs TensorRT-LLM {oldest} or later, but {found}. Use the "
            "tgi-trtllm image, which has it, or --backend embedded."
        )
    return version


def import_library() -> Library:
    """Takes seconds, loads CUDA and starts MPI."""
    version = require_release()
    # From 1.3 on, it would otherwise report the model and the machine to NVIDIA.
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    try:
        return Library(version, import_module("tensorrt_llm.llmapi"))
    except Exception as error:  # A broken installation also raises OSError and AssertionError.
        raise UserError(
            f"TensorRT-LLM {version} is installed, but cannot be imported "
            f"({type(error).__name__}: {error}). Check it with `python -c 'import tensorrt_llm'`, "
            "or use --backend embedded."
        ) from error
