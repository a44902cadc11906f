"""Reads a LoRA adapter as PEFT saves it, and refuses whatever would not be applied exactly."""

import re
from collections.abc import Sequence
from math import isfinite, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tgi_trtllm._embedded.weights.tensors import spellings
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json

_PREFIX = "base_model.model."
_READ = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters"}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "ensure_weight_tying"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config", "astra_config"),
}
"""They describe the training, or choose the modules, which the tensors tell."""
_SERVED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The other initializations change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
"""Any other setting must be off, so that one which a later PEFT adds is not ignored."""
_COMPARED_ROWS = 2048
_EXPERT_LAYOUT_CHANGED = (0, 19)
"""Earlier releases of PEFT took stacked experts' outputs for their inputs."""


class Update(NamedTuple):
    """It adds `b @ a` to a weight. Both are float32, and may be stacks."""

    a: Tensor
    b: Tensor


class SavedAdapter:
    def __init__(self, folder: Path, name: str, max_rank: int) -> None:
        self._name, self._max_rank = name, max_rank
        self._config = read_json(folder / "adapter_config.json")
        self._check_config()
        self._tensors = {key.removeprefix(_PREFIX): one for key, one in self._read(folder).items()}
        self._unused = set(self._tensors)

    def linear(self, names: Sequence[str], outputs: int, inputs: int) -> Update | None:
        """`names` are those that the module has in different releases of transformers."""
        if (module := self._find(names)) is None:
            return None
        parameter = f"{module}.weight"
        rank, scale = self._settings(parameter if self._targets(parameter) else module)
        a = self._take(f"{module}.lora_A.weight", rank, inputs)
        return Update(a, self._take(f"{module}.lora_B.weight", outputs, rank) * scale)

    def embedding(self, name: str, tokens: int, width: int) -> Update | None:
        """As of a linear module whose input is one-hot."""
        if (module := self._find([name], "lora_embedding_A")) is None:
            return None
        rank, scale = self._settings(module)
        a = self._take(f"{module}.lora_embedding_A", rank, tokens)
        return Update(a, self._take(f"{module}.lora_embedding_B", width, rank) * scale)

    def check_base(self, name: str, ours: Tensor, tokens: int, share: slice) -> None:
        """PEFT saves the weight of an adapted embedding or head too, and loads it over the model's.
        `ours` is that `share` of it. They may differ by the rounding of the type it trained in."""
        if (module := self._find([name], "base_layer.weight")) is None:
            return
        saved = self._tensors[key := f"{module}.base_layer.weight"]
        pairs = zip(saved[share].split(_COMPARED_ROWS), ours.split(_COMPARED_ROWS), strict=True)
        if saved.shape != (tokens, ours.shape[1]) or not all(
            torch.allclose(one.float(), own.cpu().float(), rtol=2**-7, atol=1e-6)
            for one, own in pairs
        ):
            raise self.refusal(f"has the tensor {key}, which is not the model's own weight")
        self._unused.discard(key)

    def stacked(
        self, names: Sequence[str], which: str, shape: tuple[int, int, int], *, transposed: bool
    ) -> Update | None:
        """One of the parameters that hold all experts. `shape` is [experts, outputs, inputs], and
        `transposed` says whether transformers keeps the last two the other way round."""
        if (experts := self._find(names)) is None or not self._targets(f"{experts}.{which}"):
            return None
        # With both parameters adapted, the second one's wrapper holds the first one's.
        is_inner = which == "gate_up_proj" and self._targets(f"{experts}.down_proj")
        module, (count, outputs, inputs) = experts + ".base_layer" * is_inner, shape
        rank, scale = self._settings(f"{experts}.{which}", modules=1 + (which == "gate_up_proj"))
        swapped = self._is_swapped(experts, module, outputs, inputs, transposed=transposed)
        if swapped:
            outputs, inputs = inputs, outputs
        a = self._take(f"{module}.lora_A.weight", count * rank, inputs).view(count, rank, inputs)
        b = self._take(f"{module}.lora_B.weight", outputs, rank * count).view(outputs, rank, count)
        b = b.permute(2, 0, 1) * scale
        return Update(b.mT, a.mT) if swapped else Update(a, b)

    def check_all_used(self) -> None:
        if self._unused:
            first, *others = sorted(self._unused)
            more = f" and {len(others)} more" if others else ""
            raise self.refusal(f"has the tensor {first}{more}, which no layer here would apply")
        if not self._tensors:
            raise self.refusal("has no tensors")

    def refusal(self, reason: str) -> UserError:
        return UserError(
            f"The adapter {self._name} {reason}. Check that it was trained on this model. If so, "
            "merge it into the model with PEFT's merge_and_unload, and serve the result."
        )

    def _check_config(self) -> None:
        for key, value in self._config.items():
            if value and key not in _READ | _WITHOUT_EFFECT and value not in _SERVED.get(key, ()):
                raise self.refusal(f"sets {key} to {value!r}, which cannot be applied exactly")

    def _read(self, folder: Path) -> dict[str, Tensor]:
        file = folder / "adapter_model.safetensors"
        try:
            return load_file(file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {file} ({error}). Download or copy it again.") from error

    def _find(self, names: Sequence[str], tensor: str = "lora_A.weight") -> str | None:
        keys = (key for name in names for key in spellings(f"{name}.{tensor}"))
        return next((key.removesuffix(f".{tensor}") for key in keys if key in self._tensors), None)

    def _targets(self, parameter: str) -> bool:
        targets = self._config.get("target_parameters") or ()
        return isinstance(targets, list) and any(
            f".{parameter}".endswith(f".{target}") for target in targets
        )

    def _is_swapped(
        self, experts: str, module: str, outputs: int, inputs: int, *, transposed: bool
    ) -> bool:
        """Whether A is on the outputs' side, which depends on PEFT's and transformers' releases."""

        def sides(module: str) -> tuple[int, int] | None:
            a, b = (self._tensors.get(f"{module}.lora_{factor}.weight") for factor in "AB")
            return (
                (len(b), a.shape[1])
                if a is not None and b is not None and a.dim() == b.dim() == 2
                else None
            )

        if outputs != inputs:
            return sides(module) == (inputs, outputs)
        # Beside a square parameter, the other one has more outputs than inputs.
        if other := sides(f"{experts}.base_layer" if module == experts else experts):
            return other[0] < other[1]
        is_old = self._peft_version() < _EXPERT_LAYOUT_CHANGED
        if transposed and not is_old:
            raise self.refusal(
                f"adapts only a square parameter of {experts}, whose two sides PEFT saves in one "
                "order with transformers 4 and in the other with 5"
            )
        return is_old and not transposed

    def _peft_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", str(self._config.get("peft_version")))[:2]))

    def _settings(self, key: str, modules: int = 1) -> tuple[int, float]:
        """The rank and the scale. A parameter that merges `modules` may have the rank of each."""
        rank = self._setting(key, "rank_pattern", "r")
        alpha = self._setting(key, "alpha_pattern", "lora_alpha")
        if type(rank) is not int or rank < 1 or type(alpha) not in (int, float):
            raise self.refusal(f"gives {key} the rank {rank!r} and the alpha {alpha!r}")
        if rank > modules * self._max_rank:
            raise UserError(
                f"The adapter {self._name} has rank {rank} on {key}, which is greater than "
                f"max_lora_rank, {self._max_rank}. "
                f"Restart with --max-lora-rank {-(-rank // modules)}."
            )
        if not isfinite(scale := alpha / (sqrt(rank) if self._config.get("use_rslora") else rank)):
            raise self.refusal(f"gives {key} the alpha {alpha}")
        return rank, scale

    def _setting(self, key: str, patterns: str, default: str) -> Any:
        try:
            for pattern, value in dict(self._config.get(patterns) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", key):
                    return value
        except (re.error, TypeError, ValueError) as error:
            raise self.refusal(f"has a {patterns} that cannot be read ({error})") from error
        return self._config.get(default, 8)  # PEFT's default for both.

    def _take(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            raise self.refusal(f"lacks the tensor {name}")
        if tensor.shape != shape or not tensor.is_floating_point():
            raise self.refusal(
                f"has {name} as {tensor.dtype} {list(tensor.shape)}, where the model and "
                f"adapter_config.json call for floating point {list(shape)}"
            )
        self._unused.discard(name)
        return tensor.to(torch.float32)
