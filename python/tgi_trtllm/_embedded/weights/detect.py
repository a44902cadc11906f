"""Reads what a checkpoint declares of its quantization, and refuses what would compute wrongly."""

from pathlib import Path
from typing import Any, NamedTuple

from tgi_trtllm._embedded.weights.formats import fp8
from tgi_trtllm._embedded.weights.formats.dense import DenseFormat
from tgi_trtllm._embedded.weights.linear import LinearFormat, Quantizer
from tgi_trtllm._embedded.weights.tensors import Unreadable
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json_if_present

QUANTIZERS: dict[str, Quantizer] = {"fp8": fp8.QUANTIZER}
"""By the value of --quantize."""

_FP8_METHODS = ("fp8", "fbgemm_fp8")
_CACHE_ONLY_METHODS = ("compressed-tensors", "modelopt")
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")
_MODELOPT_BLOCK = (128, 128)
"""ModelOpt does not record it."""


class Declared(NamedTuple):
    fp8: bool = False
    block: tuple[int, int] | None = None
    """Of FP8 weights, if they are scaled by blocks."""
    mxfp4: bool = False

    def formats(self, *, has_fp8: bool) -> list[LinearFormat]:
        """Those that the checkpoint's weights may be in, each set up for this device."""
        return [fp8.Fp8Format(has_fp8, self.block, self.fp8), DenseFormat()]


def read_quantization(folder: Path, config: dict[str, Any]) -> Declared:
    """Refuses every format that the engine cannot read."""
    saved = config.get("quantization_config") or config.get("compression_config")
    # Older ModelOpt releases write only this file.
    saved = saved or read_json_if_present(folder / "hf_quant_config.json")
    try:
        if "quantization" in saved:
            saved = {"quant_method": "modelopt"} | saved["quantization"]
        if saved.get("quant_method") == "mxfp4" and config.get("model_type") == "gpt_oss":
            return Declared(mxfp4=True)
        return _read(saved) if saved else Declared()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The quantization settings in {folder} are malformed ({error!r}). Restore the "
            "config.json that came with the weights."
        ) from error


def _read(saved: dict[str, Any]) -> Declared:
    method, algorithm = saved.get("quant_method"), (saved.get("quant_algo") or "").upper()
    groups = [_group(*named) for named in (saved.get("config_groups") or {}).items()]
    groups += (saved.get("quantized_layers") or {}).values()
    algorithms = [algorithm, *(group.get("quant_algo", "").upper() for group in groups)]
    schemes = [group["weights"] for group in groups if group.get("weights")]
    if groups or algorithm:
        is_fp8 = all(map(_is_fp8, schemes)) and all(
            name in ("", "MIXED_PRECISION") or name.startswith("FP8") for name in algorithms
        )
    else:
        is_fp8 = method in _FP8_METHODS + _CACHE_ONLY_METHODS
    if not is_fp8:
        raise Unreadable(f"is quantized with {algorithm or saved.get('format') or method}")
    if (saved.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unreadable("packs sparse weights (sparsity_config)")
    for transform in ((saved.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(step["location"] not in _FOLDED_INTO_WEIGHTS for step in transform["apply"]):
            raise Unreadable("rotates its activations as it runs (transform_config)")
    blocks = [saved.get("weight_block_size"), *(one.get("block_structure") for one in schemes)]
    sizes = {_block(block) for block in blocks if block}
    if len(sizes) > 1:
        raise Unreadable("has blocks of several sizes")
    by_blocks = any(name.startswith(("FP8_PB", "FP8_BLOCK")) for name in algorithms)
    has_weights = method in _FP8_METHODS or bool(schemes) or any(algorithms)
    return Declared(has_weights, next(iter(sizes), _MODELOPT_BLOCK if by_blocks else None))


def _group(name: str, group: Any) -> Any:
    """In compressed-tensors, a list of targets means the preset that the group is named after."""
    return {"quant_algo": name} if isinstance(group, list) else group


def _is_fp8(scheme: dict[str, Any]) -> bool:
    kind = scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)
    return kind == ("float", 8, True) and (scheme.get("group_size") or 0) <= 0


def _block(saved: Any) -> tuple[int, int]:
    rows, columns = map(int, saved.split("x") if isinstance(saved, str) else saved)
    if min(rows, columns) < 1:
        raise ValueError(f"a block of {saved}")
    return rows, columns
