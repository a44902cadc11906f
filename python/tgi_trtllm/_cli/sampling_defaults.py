"""`--generation-config` and `--override-generation-config`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tgi_trtllm import _native
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model
from tgi_trtllm._options.flag import json_object

_OVERRIDE = "--override-generation-config"


@dataclass(frozen=True)
class SamplingDefaults:
    changes: dict[str, Any]
    """To the model's `generation_config.json`, where None unsets. Its EOS ids always stay."""

    @classmethod
    def of(cls, source: str, overrides: str | None) -> "SamplingDefaults":
        names = _native.sampling_default_names()
        changes = json_object(_OVERRIDE, overrides)
        for name, value in changes.items():
            if name not in names:
                raise UserError(
                    f"{_OVERRIDE} cannot set `{name}`: send it in each request. It can set "
                    f"{', '.join(names)}."
                )
            if value is not None and type(value) not in (int, float):
                raise UserError(f"`{name}` in {_OVERRIDE} must be a number, not {value!r}.")
        if source == "auto":
            return cls(changes)
        file = Path(source).expanduser() / "generation_config.json"
        base = {} if source == "vllm" else read_json(file)
        return cls({name: base.get(name) for name in names} | changes)

    def apply(self, model: Model) -> Model:
        return replace(model, generation_config=model.generation_config | self.changes)
