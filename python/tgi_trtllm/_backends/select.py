"""Chooses the backend for a model, and says why."""

from collections.abc import Callable
from importlib import import_module
from typing import Literal, NamedTuple

from tgi_trtllm import _native
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import visible_gpus
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendName, BackendOptions
from tgi_trtllm._trt_engines.release import installed_version

Run = Callable[[_native.Port, Model, BackendOptions], None]


class Choice(NamedTuple):
    backend: BackendName
    reason: str


def choose_backend(
    asked: BackendName | Literal["auto"], model: Model, options: BackendOptions
) -> Choice:
    if model.kind == "engine" and asked in ("embedded", "llmapi"):
        raise UserError(
            f"{model.id} is a TensorRT-LLM engine, and --backend {asked} needs a checkpoint. "
            "Leave out --backend, or give the checkpoint that the engine was built from."
        )
    if asked != "auto":
        return Choice(asked, "it was asked for")
    if model.kind == "engine":
        return Choice("executor", "the model is a TensorRT-LLM engine")
    if options.device is not None:
        return Choice("embedded", "--device is its option")
    version = installed_version()
    if version is None:
        return Choice("embedded", "TensorRT-LLM is not installed")
    if not visible_gpus():
        return Choice("embedded", f"TensorRT-LLM {version} is installed, but no GPU is visible")
    return Choice("llmapi", f"TensorRT-LLM {version} and a GPU are present")


def entry_point(backend: BackendName) -> Run:
    run: Run = import_module(f"tgi_trtllm._backends.{backend}.backend").run
    return run
