"""Finds the engine that `--model-id` names, and its tokenizer, in each layout that people use."""

import glob
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import visible_gpus
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._model.hub import or_last_whole_copy
from tgi_trtllm._model.model import Model
from tgi_trtllm._model.repository import Repository
from tgi_trtllm._model.resolve import named_tokenizer
from tgi_trtllm._model.tokenizer import TOKENIZER_FILES, has_tokenizer
from tgi_trtllm._options import ModelOptions
from tgi_trtllm._trt_engines import s3
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.manifest import MANIFEST_FILE
from tgi_trtllm._trt_engines.problems import refusal, release_problems
from tgi_trtllm._trt_engines.release import is_pinned

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.xz", ".tar.bz2")
_ENGINE_FILES = ["*/" * depth + "*.engine" for depth in range(4)]
_DESCRIPTION = ("config.json", MANIFEST_FILE)
_CONTENT = ("rank*", "quant_cfg.json", "generation_config.json")


@dataclass(frozen=True)
class EngineSource:
    folder: Path
    revision: str | None
    """The Hub commit, if the files came from there."""


def holds_engine(model_id: str, revision: str | None = None) -> bool:
    """Whether `find_engine` would take `model_id` for one. Downloads nothing."""
    if model_id.startswith(s3.SCHEME) or _is_local_archive(model_id):
        return True
    return bool(_engine_places(Repository.find(model_id, revision)))


@or_last_whole_copy
def resolve_engine(options: ModelOptions, *, trust_remote_code: bool) -> Model | None:
    """The engine with its tokenizer. None means that the model is no engine."""
    engine = find_engine(options.model_id, options.revision)
    if engine is None:
        return None
    tokenizer = named_tokenizer(options, trust_remote_code) or find_tokenizer(engine.folder)
    return Model(
        id=options.model_id,
        kind="engine",
        folder=engine.folder,
        config=read_json(engine.folder / "config.json"),
        tokenizer_folder=tokenizer,
        generation_config=read_json_if_present(engine.folder / "generation_config.json")
        or read_json_if_present(tokenizer / "generation_config.json"),
        revision=engine.revision,
    )


def find_engine(model_id: str, revision: str | None = None) -> EngineSource | None:
    """Fetches what is not on this machine. None means that `model_id` is no engine."""
    remote = model_id.startswith(s3.SCHEME)
    if _is_local_archive(model_id) or (remote and model_id.endswith(_ARCHIVES)):
        raise _archive(model_id)
    if remote:
        return EngineSource(s3.fetch_with(model_id, _fetch_from_s3), None)
    source = Repository.find(model_id, revision)
    if (found := _fetch(model_id, source)) is None:
        return None
    root, place = found
    source.keep()
    return EngineSource(root / place, None if source.folder else root.name)


def _fetch_from_s3(prefix: s3.Prefix) -> Path:
    if (found := _fetch(prefix.name, prefix)) is None:
        raise UserError(
            f"{prefix.name} holds no engine (config.json beside rank0.engine). To serve a "
            "checkpoint, copy it to a folder first."
        )
    return Path(*found)


def _fetch(model_id: str, source: Repository | s3.Prefix) -> tuple[Path, PurePosixPath] | None:
    """The folder of the fetched files, and the engine's place in it."""
    places = _engine_places(source)
    if not places:
        archives = source.files(f"*{ending}" for ending in _ARCHIVES)
        if archives and not source.files(["config.json"]):
            raise _archive(f"{model_id.rstrip('/')}/{archives[0]}")
        return None

    root = source.fetch(_inside(places, _DESCRIPTION))
    place = _choose(model_id, {place: TrtEngine.read(root / place) for place in places})
    if source.folder is None:
        # Weights are large: do not fetch those of an engine that cannot run.
        engine = TrtEngine.read(root / place)
        if problems := release_problems(engine):
            raise refusal(engine, model_id, problems)
        tokenizer = _inside(_tokenizer_places(place), [*TOKENIZER_FILES, "generation_config.json"])
        root = source.fetch([*_inside([place], [*_DESCRIPTION, *_CONTENT]), *tokenizer])
    return root, place


def find_tokenizer(folder: Path) -> Path:
    places = [Path(place) for place in _tokenizer_places(PurePosixPath(folder.absolute()))]
    for place in places:
        if has_tokenizer(place):
            return place
    raise UserError(
        f"The engine has no tokenizer: there is no tokenizer.json in "
        f"{' or '.join(map(str, places))}. Pass the Hub id or the folder of the model that it was "
        "built from as --tokenizer-name."
    )


def _tokenizer_places(engine: PurePosixPath) -> list[PurePosixPath]:
    beside = [engine.with_name("model_tokenizer")] if engine.name == "model_weights" else []
    return [engine, engine / "tokenizer", *beside]


def _engine_places(source: Repository | s3.Prefix) -> list[PurePosixPath]:
    root = PurePosixPath()
    if source.files(["config.json"]):
        if source.files(["*.engine"]):
            return [root]
        # A folder that lost its rank files is still an engine, and is refused as one.
        if source.folder and "build_config" in read_json(source.folder / "config.json"):
            return [root]
        if source.files(["*.safetensors", "*.bin"]):
            return []
    places = {PurePosixPath(name).parent for name in source.files(_ENGINE_FILES)}
    return sorted(place for place in places if source.files(_inside([place], ["config.json"])))


def _choose(model_id: str, engines: dict[PurePosixPath, TrtEngine]) -> PurePosixPath:
    """A repository may hold one engine for each GPU or release."""
    if len(engines) == 1:
        return next(iter(engines))
    gpus = visible_gpus()

    def fits(engine: TrtEngine) -> bool:
        built_for = engine.manifest and engine.manifest.gpu.architecture
        same_gpu = all(built_for in (None, gpu.architecture) for gpu in gpus[: engine.world_size])
        return is_pinned(engine.version) and same_gpu and engine.world_size <= len(gpus)

    fitting = [place for place, engine in engines.items() if fits(engine)]
    if len(fitting) == 1:
        return fitting[0]
    listing = "".join(
        f"\n  {place}: TensorRT-LLM {engine.version}, {engine.world_size} x "
        f"{engine.manifest.gpu if engine.manifest else 'an unrecorded GPU'}"
        for place, engine in engines.items()
    )
    raise UserError(
        f"{model_id} holds {len(engines)} engines, of which {len(fitting) or 'none'} can run here. "
        f"Give the folder or the s3:// prefix of one of them.{listing}"
    )


def _inside(places: list[PurePosixPath], patterns: tuple[str, ...] | list[str]) -> list[str]:
    return [str(PurePosixPath(glob.escape(str(place)), p)) for place in places for p in patterns]


def _is_local_archive(name: str) -> bool:
    return name.endswith(_ARCHIVES) and Path(name).expanduser().is_file()


def _archive(name: str) -> UserError:
    return UserError(
        f"{name} is an archive, and an engine is served from a folder. Unpack it "
        f"(mkdir engine && tar -xf {PurePosixPath(name).name} -C engine), and give that folder, "
        "or an s3:// prefix that holds its files."
    )
