"""Why an engine cannot run on this machine, and the command that builds one that can."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import GpuInfo, shortage
from tgi_trtllm._model.files import refuse_lfs_pointer
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.recipe import KV_CACHE_DTYPES, QUANTIZATIONS, Recipe
from tgi_trtllm._trt_engines.release import PINNED_VERSION, installed_version, is_pinned
from tgi_trtllm._trt_engines.weight_format import BLOCK_FP8

UNKNOWN_MODEL = "MODEL_ID"


@dataclass(frozen=True)
class Problem:
    text: str
    rebuild: dict[str, Any] | None = None
    """The fields of the `Recipe` to change, if building again mends it."""


def release_problems(engine: TrtEngine) -> list[Problem]:
    if not is_pinned(engine.version):
        return [
            Problem(
                f"It was built by TensorRT-LLM {engine.version}, and this server runs "
                f"{PINNED_VERSION}. An engine loads only in the release that built it.",
                rebuild={},
            )
        ]
    built = engine.manifest and engine.manifest.libraries.get("tensorrt")
    installed = installed_version("tensorrt")
    if built and installed and built != installed:
        text = f"It was built with TensorRT {built}, and {installed} is installed."
        return [Problem(text, rebuild={})]
    if engine.quantization == BLOCK_FP8:
        text = (
            "It was built from a block FP8 checkpoint, whose scales the builder drops, so it "
            "answers with noise. Serve that checkpoint with --backend llmapi."
        )
        return [Problem(text)]
    if not engine.in_flight_batching:
        text = "It was built without the paged cache and packed input that batching needs."
        return [Problem(text, rebuild={})]
    return []


def file_problems(engine: TrtEngine) -> list[Problem]:
    present = [path for path in engine.rank_files if path.is_file() and path.stat().st_size]
    for path in present:
        refuse_lfs_pointer(path)
    missing = ", ".join(path.name for path in engine.rank_files if path not in present)
    if not missing:
        return []
    text = (
        f"It is built for {_gpus(engine.world_size)}, and lacks {missing} (absent or empty). "
        "Copy the folder again."
    )
    return [Problem(text, rebuild={})]


def gpu_problems(engine: TrtEngine, gpus: list[GpuInfo]) -> list[Problem]:
    problems = []
    if text := shortage(engine.world_size, gpus):
        one_gpu = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
        # Any divisor of a tensor-parallel size that worked also divides the attention heads.
        fitting = [n for n in range(1, len(gpus) + 1) if engine.tensor_parallel % n == 0]
        rebuild = one_gpu | {"tensor_parallel_size": fitting[-1]} if fitting else None
        problems.append(Problem(text, rebuild))
    if engine.manifest:
        built_for = engine.manifest.gpu
        others = [g for g in gpus[: engine.world_size] if g.architecture != built_for.architecture]
        if others:
            text = (
                f"It was built for {built_for}, and would run on {others[0]}. An engine loads "
                "only on the architecture that built it."
            )
            problems.append(Problem(text, rebuild={}))
    return problems


def refusal(
    engine: TrtEngine, name: str, problems: list[Problem], tokenizer: Path | None = None
) -> UserError:
    return UserError(
        f"The engine {name} cannot run here.\n{explain(engine, name, problems, tokenizer)}"
    )


def explain(engine: TrtEngine, name: str, problems: list[Problem], tokenizer: Path | None) -> str:
    """Every problem, then one command that mends all that a build can."""
    lines = [f"  - {problem.text}" for problem in problems]
    rebuilds = [problem.rebuild for problem in problems if problem.rebuild is not None]
    if rebuilds:
        changes = {key: value for rebuild in rebuilds for key, value in rebuild.items()}
        recipe = replace(_recipe(engine, tokenizer), **changes)
        lines.append("To build one that can, run this on this machine, and serve its --output:")
        lines.append(f"  {recipe.command(_new_folder(name))}")
        if recipe.model_id == UNKNOWN_MODEL:
            lines.append(f"The engine does not record its model: put that for {UNKNOWN_MODEL}.")
    return "\n".join(lines)


def our_name(names: dict[str, str], algorithm: str | None) -> str | None:
    return next((ours for ours, theirs in names.items() if theirs == algorithm), None)


def _recipe(engine: TrtEngine, tokenizer: Path | None) -> Recipe:
    if engine.manifest:
        return engine.manifest.options
    return Recipe(
        model_id=_hub_id(tokenizer) or UNKNOWN_MODEL,
        dtype=engine.dtype if engine.dtype in ("float16", "bfloat16") else None,
        quantize=our_name(QUANTIZATIONS, engine.quantization),
        kv_cache_dtype=our_name(KV_CACHE_DTYPES, engine.kv_cache_quantization),
        tensor_parallel_size=engine.tensor_parallel,
        pipeline_parallel_size=engine.pipeline_parallel,
        max_batch_size=engine.max_batch_size,
        max_total_tokens=engine.max_total_tokens,
        max_lora_rank=engine.max_lora_rank or None,
        enable_prefill_logprobs=engine.gather_context_logits,
    )


def _hub_id(tokenizer: Path | None) -> str | None:
    """A tokenizer that came from the Hub names the model: `models--owner--name/snapshots/..`."""
    repository = tokenizer.parent.parent.name if tokenizer else ""
    if not tokenizer or not repository.startswith("models--") or any(tokenizer.glob("*.engine")):
        return None
    return repository.removeprefix("models--").replace("--", "/")


def _new_folder(name: str) -> Path:
    """Never the engine's own: other machines may be serving it."""
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir():
        return Path("/engines", folder.name)
    stem = folder.parent / folder.name if len(folder.parts) > 2 else folder / "engine"
    candidates = (Path(f"{stem}-{number}") for number in range(2, 1000))
    return next(candidate for candidate in candidates if not candidate.exists())


def _gpus(count: int) -> str:
    return "one GPU" if count == 1 else f"{count} GPUs"
