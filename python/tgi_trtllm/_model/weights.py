"""Chooses one copy of a checkpoint's weights, where a repository may hold several."""

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, refuse_lfs_pointer
from tgi_trtllm._model.source import Source


def fetch_weights(source: Source, *, allow_pickles: bool) -> None:
    names = _weight_files(source, allow_pickles)
    folder = source.fetch(names)
    for name in names:
        if not (folder / name).is_file():
            raise UserError(f"{source.name} lacks {name}, which its index lists. Fetch it again.")
        refuse_lfs_pointer(folder / name)


def _weight_files(source: Source, allow_pickles: bool) -> list[str]:
    loose = [name for name in source.files(["*.safetensors"]) if not name.startswith("adapter_")]
    if names := _whole_or_shards(source, "model.safetensors") or loose:
        return names
    if source.files(["pytorch_model*.bin"]):
        if allow_pickles:
            names = _whole_or_shards(source, "pytorch_model.bin")
            return names or source.files(["pytorch_model*.bin"])
        raise UserError(
            f"{source.name} has only pickled weights (pytorch_model*.bin), which can run code as "
            "they load. Convert them to safetensors, or pass --trust-remote-code."
        )
    if source.folder is None:
        cure = "If you are offline, start once with a connection, to download them."
    else:
        cure = "To measure speed without them, pass --random-weights."
    raise UserError(f"{source.name} has no weights (*.safetensors). {cure}")


def _whole_or_shards(source: Source, whole: str) -> list[str]:
    index = f"{whole}.index.json"
    if source.files([whole]):
        return [whole]
    if not source.files([index]):
        return []
    path = source.fetch([index]) / index
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
        raise UserError(f"{path} needs a `weight_map` from tensor names to file names.")
    return sorted(set(shards.values()))
