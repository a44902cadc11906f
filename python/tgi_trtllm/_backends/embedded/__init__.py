"""Serves the bridge with the engine in `tgi_trtllm._embedded`."""

from tgi_trtllm._backends.hidden_states import HiddenStateReader
from tgi_trtllm._backends.record import Backend
from tgi_trtllm._embedded.config import SUPPORTED_FLAGS
from tgi_trtllm._embedded.worker.ranks.processes import end_followers_of
from tgi_trtllm._model.config import prefetch_config
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions


def _prepare(model: Model, _options: BackendOptions) -> Model:
    prefetch_config(model.config)
    return model


def _capture(
    model: Model, options: BackendOptions, layers: tuple[int, ...], _depth: int
) -> HiddenStateReader:
    from tgi_trtllm._backends.embedded.capture import EmbeddedReader

    return EmbeddedReader.load(model.folder, options, layers)


BACKEND = Backend(
    name="embedded",
    devices=("cpu", "cuda"),
    supported_flags=SUPPORTED_FLAGS,
    ignored_flags=("synthetic_step_seconds",),
    prepare=_prepare,
    capture=_capture,
    interrupt=end_followers_of,
)
