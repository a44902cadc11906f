"""Serves the bridge with the engine in `tgi_trtllm._embedded`."""

from tgi_trtllm._backends.hidden_states import HiddenStateReader
from tgi_trtllm._backends.record import Backend
from tgi_trtllm._model.config import prefetch_config
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions

SUPPORTED_FLAGS = (
    "cuda_graphs",
    "cuda_memory_fraction",
    "device",
    "draft_model_id",
    "dtype",
    "kv_cache_dtype",
    "max_batch_prefill_tokens",
    "max_batch_size",
    "max_batch_total_tokens",
    "max_input_tokens",
    "max_total_tokens",
    "num_shard",
    "prefix_caching",
    "quantize",
    "random_weights",
    "speculate",
    "trust_remote_code",
)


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
)
