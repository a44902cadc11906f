"""`--speculate N`: an EAGLE-3 draft if one is named, else the model's MTP layers, else n-grams."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tgi_trtllm._backends.llmapi.library import Library
from tgi_trtllm._backends.llmapi.support import draft_obstacle
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._options import BackendOptions


@dataclass(frozen=True)
class Speculation:
    method: Literal["n-gram", "EAGLE-3", "MTP"]
    draft_tokens: int
    configuration: str
    """The name of the library's class."""
    fixed: dict[str, Any]
    defaults: dict[str, Any]

    @property
    def samples_in_the_model(self) -> bool:
        """Then none of the library's samplers sees the logits."""
        return self.method != "n-gram"


def choose_speculation(
    library: Library, model: Model, options: BackendOptions
) -> Speculation | None:
    count = options.speculate
    if not count:
        return None
    if options.draft_model:
        return _eagle3(library, options.draft_model, count)
    if setting(model, "num_nextn_predict_layers"):
        name = "MTPDecodingConfig"
        # Releases that have this helper field accept `max_draft_len`, and go by the other.
        older = library.takes("num_nextn_predict_layers_from_model_config", name)
        fixed = {"num_nextn_predict_layers" if older else "max_draft_len": count}
        return Speculation("MTP", count, name, fixed | _sampling(library, name), {})
    # The library's own default shares one pool among requests, and so among users.
    defaults = {"max_matching_ngram_size": 3, "is_public_pool": False, "is_use_oldest": False}
    return Speculation("n-gram", count, "NGramDecodingConfig", {"max_draft_len": count}, defaults)


def _eagle3(library: Library, folder: Path, count: int) -> Speculation:
    if obstacle := draft_obstacle(folder):
        raise UserError(
            f"--draft-model-id {folder} {obstacle}. Use another draft, or --backend embedded."
        )
    config = read_json(folder / "config.json")
    name = "Eagle3DecodingConfig"
    if not hasattr(library.api, name):
        name = "EagleDecodingConfig"
    renamed = library.takes("speculative_model", name)
    fixed = {
        "max_draft_len": count,
        "speculative_model" if renamed else "speculative_model_dir": str(folder.absolute()),
        **_sampling(library, name),
    }
    defaults = {}
    if layers := (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids"):
        defaults["eagle3_layers_to_capture"] = set(layers)
    return Speculation("EAGLE-3", count, name, fixed, defaults)


def _sampling(library: Library, configuration: str) -> dict[str, Any]:
    """Without this, the releases that have it answer every request greedily."""
    field = "allow_advanced_sampling"
    return {field: True} if library.takes(field, configuration) else {}
