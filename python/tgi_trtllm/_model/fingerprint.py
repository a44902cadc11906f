"""Tells one checkpoint from another. Engine manifests and captures store the result."""

from tgi_trtllm._model.model import Model
from tgi_trtllm._scratch import digest


def fingerprint(model: Model) -> str:
    """Changes when the weights do, without reading them."""
    if model.revision:
        return digest([model.id, model.revision])
    weights = [*model.folder.glob("*.safetensors"), *model.folder.glob("*.bin")]
    files = {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in weights}
    return digest([str(model.folder.resolve()), model.config, files])
