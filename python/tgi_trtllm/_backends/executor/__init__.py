"""TensorRT-LLM's C++ Executor. Python starts it; `backends/trtllm` then serves without Python."""

from tgi_trtllm._backends.executor import launch, settings
from tgi_trtllm._backends.record import Backend, RankLauncher
from tgi_trtllm._trt_engines.release import require_pinned_release

_NO_DRAFTS = "Engines run neither n-gram nor EAGLE-3 drafts, so serve the checkpoint there."

BACKEND = Backend(
    name="executor",
    devices=("cuda",),
    model_kinds=("checkpoint", "engine"),
    supported_flags=settings.SUPPORTED_FLAGS,
    ignored_flags=("language_model_only", "mm_processor_kwargs", "synthetic_step_seconds"),
    hints={
        "speculate": _NO_DRAFTS,
        "draft_model_id": _NO_DRAFTS,
        "device": "Choose GPUs with CUDA_VISIBLE_DEVICES.",
    },
    require_library=require_pinned_release,
    prepare=launch.prepare,
    ranks=RankLauncher(launch.count_ranks, launch.run_ranks),
)
