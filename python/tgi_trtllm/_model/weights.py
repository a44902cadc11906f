"""Chooses one copy of a checkpoint's weights, where a repository may hold several."""

from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, refuse_lfs_pointer
from tgi_trtllm._model.repository import Repository


def fetch_weights(repository: Repository, *, allow_pickles: bool) -> None:
    names = _choose(repository, allow_pickles)
    folder = repository.fetch(names)
    for name in names:
        if not (folder / name).is_file():
            raise UserError(
                f"{repository.name} lacks {name}, which its index lists. Fetch it again."
            )
        refuse_lfs_pointer(folder / name)
    repository.keep()


def weight_files(folder: Path, *, allow_pickles: bool) -> list[Path]:
    """The files to load from a fetched checkpoint: all `*.safetensors`, or all pickles."""
    repository = Repository(str(folder), revision=None, folder=folder)
    return [folder / name for name in _choose(repository, allow_pickles)]


def _choose(repository: Repository, allow_pickles: bool) -> list[str]:
    """Prefers the file names that transformers reads, since other files may be a second copy."""
    loose = [
        name for name in repository.files(["*.safetensors"]) if not name.startswith("adapter_")
    ]
    if names := _whole_or_shards(repository, "model.safetensors") or loose:
        return names
    if repository.files(["pytorch_model*.bin"]):
        if allow_pickles:
            names = _whole_or_shards(repository, "pytorch_model.bin")
            return names or repository.files(["pytorch_model*.bin"])
        raise UserError(
            f"{repository.name} has only pickled weights (pytorch_model*.bin), which can run code "
            "as they load. Convert them to safetensors, or pass --trust-remote-code."
        )
    if repository.folder is None:
        hint = "If you are offline, start once with a connection, to download them."
    else:
        hint = "To measure speed without them, pass --random-weights."
    raise UserError(f"{repository.name} has no weights (*.safetensors). {hint}")


def _whole_or_shards(repository: Repository, whole: str) -> list[str]:
    index = f"{whole}.index.json"
    alone = [whole] if repository.files([whole]) else []
    if not repository.files([index]):
        return alone
    path = repository.fetch([index]) / index
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
        raise UserError(f"{path} needs a `weight_map` from tensor names to file names.")
    # Quantizers list further files beside a whole one, such as an MTP head's. An index that leaves
    # the whole one out is from an earlier save.
    names = sorted(set(shards.values()))
    return names if whole in names else alone or names
