"""TensorRT-LLM's Python `LLM` API, which runs a checkpoint with no engine.

Before the port opens, `library` finds out what the installed release offers, and `arguments`,
`speculation`, `grammars` and `sampler` decide what to ask of it. After that, `request_loop` gives
each request a `generation`.
"""

from tgi_trtllm._backends.hidden_states import HiddenStateReader
from tgi_trtllm._backends.llmapi.arguments import SUPPORTED_FLAGS
from tgi_trtllm._backends.llmapi.library import require_release
from tgi_trtllm._backends.llmapi.support import find_obstacle
from tgi_trtllm._backends.record import Backend
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions


def _capture(
    model: Model, options: BackendOptions, layers: tuple[int, ...], depth: int
) -> HiddenStateReader:
    from tgi_trtllm._backends.llmapi.capture import LlmApiReader

    return LlmApiReader(model, options, layers, depth)


BACKEND = Backend(
    name="llmapi",
    devices=("cuda",),
    supported_flags=SUPPORTED_FLAGS,
    ignored_flags=("synthetic_step_seconds",),
    hints={
        "device": "Choose GPUs with CUDA_VISIBLE_DEVICES.",
        "mm_processor_kwargs": "Change preprocessor_config.json in a copy of the model's folder.",
        "quantize": "Leave out --quantize, and serve a checkpoint that is already quantized.",
    },
    require_library=require_release,
    obstacle=find_obstacle,
    capture=_capture,
)
