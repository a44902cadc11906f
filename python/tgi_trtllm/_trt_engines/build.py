"""Carries out a plan, so that the output is either a whole engine or untouched."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import number_gpus_by_bus, visible_gpus
from tgi_trtllm._model.files import read_json_if_present
from tgi_trtllm._model.fingerprint import fingerprint
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._model.tokenizer import TOKENIZER_FILES, load_tokenizer
from tgi_trtllm._scratch import exclusive_scratch
from tgi_trtllm._trt_engines import build_worker
from tgi_trtllm._trt_engines.checkpoint import readable_checkpoint
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.manifest import Manifest
from tgi_trtllm._trt_engines.plan import BuildPlan
from tgi_trtllm._trt_engines.problems import file_problems
from tgi_trtllm._trt_engines.release import installed_version
from tgi_trtllm._trt_engines.vocabulary import Vocabulary
from tgi_trtllm._trt_engines.windows import checkpoint_windows

logger = logging.getLogger(__name__)

_LIBRARIES = ("tensorrt_llm", "tensorrt", "nvidia-modelopt", "tgi-trtllm")
_SCRATCH = ".building"


def manifest_for(plan: BuildPlan) -> Manifest:
    """What building here would record. Raises if these GPUs cannot build it."""
    gpus = visible_gpus()
    if fault := plan.gpu_fault(gpus):
        raise UserError(f"Cannot build the engine here. {fault}")
    trust = plan.recipe.trust_remote_code
    return Manifest(
        libraries={name: found for name in _LIBRARIES if (found := installed_version(name))},
        gpu=gpus[0],
        options=plan.recipe,
        checkpoint_id=fingerprint(plan.model),
        vocabulary_sha256=Vocabulary.read(
            plan.model.tokenizer_folder, trust_remote_code=trust
        ).sha256,
        attention_windows=checkpoint_windows(plan.model.config),
    )


def is_built(manifest: Manifest, output: Path) -> bool:
    """True if `output` holds this very engine, False if it is free; otherwise raises."""
    if not output.exists() or (output.is_dir() and not _content(output)):
        return False
    found = Manifest.read(output) if output.is_dir() else None
    if found and found.identity == manifest.identity and not file_problems(TrtEngine.read(output)):
        return True
    what = "holds another engine, or a damaged one" if found else "exists, and is no empty folder"
    raise UserError(f"{output} {what}. Remove it, or build somewhere else.")


def record_windows(manifest: Manifest, output: Path) -> None:
    """Completes the manifest of an engine that was built before windows were recorded."""
    found = Manifest.read(output)
    if found and found.attention_windows is None:
        with suppress(OSError):  # On a read-only volume, the server warns that they are missing.
            replace(found, attention_windows=manifest.attention_windows).write(output)


def build(plan: BuildPlan, manifest: Manifest, output: Path) -> None:
    """Does nothing if the engine is there, also when another process has just built it."""
    output = output.resolve()
    # A folder that exists may be a mounted volume, which nothing can be renamed over.
    in_place = output.is_dir()
    place = output / _SCRATCH if in_place else output.with_name(f".{output.name}{_SCRATCH}")
    with exclusive_scratch(place) as scratch:
        if is_built(manifest, output):
            return
        logger.info("Building an engine for %s. This takes minutes.", plan.model.id)
        try:
            engine = _assemble(plan, manifest, scratch)
            if in_place:
                # Without config.json the folder is no engine, so that comes last.
                for path in sorted(engine.iterdir(), key=lambda path: path.name == "config.json"):
                    path.rename(output / path.name)
            else:
                engine.rename(output)
        except OSError as error:
            raise UserError(f"Cannot write the engine to {output}: {error}.") from error


def _content(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in (_SCRATCH, "lost+found")]


def _assemble(plan: BuildPlan, manifest: Manifest, scratch: Path) -> Path:
    trust = plan.recipe.trust_remote_code
    with readable_checkpoint(plan.model, trust_remote_code=trust) as checkpoint:
        _run_worker({"model": str(checkpoint.absolute()), **plan.arguments()}, scratch)
    engine = scratch / "engine"
    engine.mkdir()
    # The library also saves a tokenizer, as its own transformers understands it. Ours is exact.
    for pattern in ("config.json", "quant_cfg.json", "rank*"):
        for path in (scratch / build_worker.SAVED).glob(pattern):
            path.rename(engine / path.name)
    if problems := file_problems(TrtEngine.read(engine)):
        raise UserError(f"TensorRT-LLM saved an incomplete engine. {problems[0].text}")
    _copy_tokenizer(plan.model, engine, trust)
    _write_generation_config(plan.model, engine)
    manifest.write(engine)
    return engine


def _run_worker(arguments: dict[str, object], scratch: Path) -> None:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        raise UserError("An engine cannot be built under mpirun. Run the same command without it.")
    (scratch / build_worker.ARGUMENTS).write_text(json.dumps(arguments))
    number_gpus_by_bus()
    # The builder drops its timing cache in the working directory, and logs to stdout.
    command = [sys.executable, "-m", build_worker.__name__, str(scratch)]
    status = subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=2).returncode
    if status == 0:
        return
    report = scratch / build_worker.ERROR
    if report.exists():
        reason = report.read_text().strip().rstrip(".")
    elif status < 0:
        reason = f"it was ended by signal {-status}"
    else:
        reason = f"it exited with status {status}"
    if "not supported in TRT-LLM" in reason:
        hint = "Engines exist for fewer models than the LLM API runs: serve with --backend llmapi."
    elif status == -signal.SIGKILL:
        hint = "The machine probably ran out of memory: a build holds the weights several times."
    elif "out of memory" in reason.lower():
        hint = "Use --quantize, more GPUs (--tensor-parallel-size), or lower the size limits."
    else:
        hint = "Its log is above."
    raise UserError(f"TensorRT-LLM could not build the engine: {reason}. {hint}")


def _copy_tokenizer(model: Model, engine: Path, trust_remote_code: bool) -> None:
    source = model.tokenizer_folder
    for pattern in (*TOKENIZER_FILES, *(["*.py"] if trust_remote_code else [])):
        for path in source.glob(pattern):
            target = engine / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
    config = read_json_if_present(source / "tokenizer_config.json")
    if not config.get("tokenizer_class"):
        # The model's config.json chose the class, and the engine's replaces it: keep the result.
        tokenizer = load_tokenizer(source, config, model.id, trust_remote_code=trust_remote_code)
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens}
        (engine / "tokenizer.json").write_text(tokenizer.json)
        (engine / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


def _write_generation_config(model: Model, engine: Path) -> None:
    """Also keeps the EOS ids of the model's config.json, which the engine's replaces."""
    config = dict(model.generation_config)
    if config.get("eos_token_id") is None and (eos := setting(model, "eos_token_id")) is not None:
        config["eos_token_id"] = eos
    (engine / "generation_config.json").write_text(json.dumps(config, indent=2) + "\n")
