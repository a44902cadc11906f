"""Finds the backends, chooses one for a model, and refuses the flags that it does not support."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple, get_args

from tgi_trtllm._backends.record import Backend
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import driver_fault, visible_gpus
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import (
    BackendChoice,
    BackendName,
    RuntimeOptions,
    flag_name,
)
from tgi_trtllm._trt_engines.release import installed_version

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    backend: Backend
    reason: str


def get_backend(name: BackendName) -> Backend:
    backend: Backend = import_module(f"{__package__}.{name}").BACKEND
    return backend


def all_backends() -> list[Backend]:
    return [get_backend(name) for name in get_args(BackendName)]


def possible_backends(asked: BackendChoice, *, is_engine: bool | None = None) -> list[Backend]:
    """What `choose_backend` may answer, without asking for the GPUs, which takes seconds."""
    if asked != "auto":
        return [get_backend(asked)]
    backends = [backend for backend in all_backends() if backend.runs_model]
    if is_engine is None:
        return backends
    return [backend for backend in backends if ("engine" in backend.model_kinds) == is_engine]


def choose_backend(
    asked: RuntimeOptions, *, is_engine: bool, read_model: Callable[[], Model]
) -> Choice:
    """`read_model` fetches a checkpoint without its weights. Few choices need it."""
    if asked.backend != "auto":
        return Choice(get_backend(asked.backend), "it was asked for")
    name, reason = _auto(asked, is_engine, read_model)
    return Choice(get_backend(name), reason)


def check_flags(backend: Backend, options: RuntimeOptions) -> None:
    """Refuses every flag that is set and that the backend does not list."""
    unsupported = [
        name for name in options.backend_flags_set() if name not in backend.supported_flags
    ]
    if refused := [name for name in unsupported if name not in backend.ignored_flags]:
        raise UserError("\n".join(_refusal(backend, name) for name in refused))
    for name in unsupported:
        logger.info("%s has no effect on the %s backend", flag_name(name), backend.name)


def check_model_kind(backend: Backend, model: Model) -> None:
    if model.kind not in backend.model_kinds:
        raise UserError(
            f"{model.id} is a TensorRT-LLM engine, and --backend {backend.name} needs a "
            "checkpoint. Leave out --backend, or give the checkpoint that the engine was built "
            "from."
        )


def _auto(
    asked: RuntimeOptions, is_engine: bool, read_model: Callable[[], Model]
) -> tuple[BackendName, str]:
    if is_engine:
        return "executor", "the model is a TensorRT-LLM engine"
    if asked.backend_options.device is not None:
        return "embedded", "--device is its option"
    version = installed_version()
    if version is None:
        return "embedded", "TensorRT-LLM is not installed"
    if not (gpus := visible_gpus()):
        fault = driver_fault() or "no GPU is visible"
        return "embedded", f"TensorRT-LLM {version} is installed, but {fault}"
    llmapi = get_backend("llmapi")
    for name in asked.backend_flags_set():
        if name in get_backend("embedded").supported_flags and name not in llmapi.supported_flags:
            return "embedded", f"TensorRT-LLM does not take {flag_name(name)}"
    options = asked.backend_options
    if draft_id := asked.model.draft_model_id:
        from tgi_trtllm._model.resolve import resolve_draft_model

        trust = options.trust_remote_code
        draft = resolve_draft_model(draft_id, weights=False, trust_remote_code=trust)
        options = replace(options, draft_model=draft)
    if obstacle := llmapi.obstacle(options, gpus[0], read_model):
        return "embedded", obstacle
    return "llmapi", f"TensorRT-LLM {version} and a GPU are present"


def _refusal(backend: Backend, name: str) -> str:
    able = " or ".join(
        f"--backend {other.name}" for other in all_backends() if name in other.supported_flags
    )
    hint = backend.hints.get(name, "Leave it out, or change the backend.")
    if not able:
        return f"No backend takes {flag_name(name)}. Leave it out."
    return (
        f"{flag_name(name)} is for {able}, and the {backend.name} backend does not take it. {hint}"
    )
