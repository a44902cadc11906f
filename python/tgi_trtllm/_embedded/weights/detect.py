"""Reads what a checkpoint declares of its quantization, and refuses what would compute wrongly."""

from pathlib import Path
from typing import Any, NamedTuple

from tgi_trtllm._embedded.kernels.operands import Encoding
from tgi_trtllm._embedded.weights.formats import fp8
from tgi_trtllm._embedded.weights.formats.dense import DenseFormat
from tgi_trtllm._embedded.weights.formats.fp4 import MXFP4_BLOCK, NVFP4_BLOCK, Fp4Format
from tgi_trtllm._embedded.weights.formats.int4 import (
    ACTIVATION_ORDER,
    PackedFormat,
    Packing,
    QweightFormat,
)
from tgi_trtllm._embedded.weights.formats.random import RandomFormat, modules_pattern
from tgi_trtllm._embedded.weights.linear import LinearFormat, Quantizer
from tgi_trtllm._embedded.weights.tensors import Unreadable
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json_if_present

QUANTIZERS: dict[str, Quantizer] = {"fp8": fp8.W8A8, "fp8-weight-only": fp8.W8A16}
"""By the value of --quantize."""

_FP8_METHODS = ("fp8", "fbgemm_fp8")
_CACHE_ONLY_METHODS = ("compressed-tensors", "modelopt")
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")
_MODELOPT_BLOCK = (128, 128)
"""ModelOpt does not record it."""
_PRESET_GROUP_SIZE = 128
_ALGORITHMS: dict[str, Encoding] = {
    "FP8": "fp8",
    "INT8": "int8",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A16_NVFP4": "nvfp4",
    "W4A8_MXFP4": "mxfp4",
}
"""By how the names of ModelOpt's algorithms and compressed-tensors' presets begin."""
_PRESETS: dict[str, Encoding] = {
    "W4A16": "int4",
    "W4A16_ASYM": "int4",
    "W8A16": "int8",
    "W8A8": "int8",
}
_SCHEMES: dict[tuple[object, object, int], Encoding] = {
    ("float", 8, 0): "fp8",
    ("float", 4, MXFP4_BLOCK): "mxfp4",
    ("float", 4, NVFP4_BLOCK): "nvfp4",
}
"""By type, bits and group size."""
_PACKINGS: dict[str, Packing] = {
    "gemm": "awq",
    "gptq": "gptq",
    "gptq_v2": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
}
_AUTO_ROUND_FP4: dict[object, Encoding] = {
    "mx_fp": "mxfp4",
    "mx_fp4": "mxfp4",
    "nv_fp": "nvfp4",
    "nv_fp4": "nvfp4",
}
"""By `data_type`. It saves these as compressed-tensors does."""
_OLDER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Older releases of these tools write only a file of their own."""
_IGNORE_LISTS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_ROTATES = "rotates its activations as it runs ({})"


class Declared(NamedTuple):
    """Each weight's own tensors say which format it is in. This has what they cannot."""

    encoding: Encoding | None = None
    """That of most weights, and so of random ones."""
    block: tuple[int, int] | None = None
    """Of 8-bit weights, if they are scaled by blocks."""
    group_sizes: frozenset[int] = frozenset()
    """Of packed integers."""
    packing: Packing | None = None
    """Of `qweight` tensors."""
    mxfp4_experts: bool = False
    """As gpt-oss has them."""
    symmetric: bool = False
    """Of `qweight` tensors."""
    ignored: tuple[str, ...] = ()
    """The modules that are not quantized. Only random weights need this, and the next."""
    by_module: tuple[tuple[str, Encoding], ...] = ()
    """If ModelOpt lists every quantized module."""
    fp8_activations: bool = False
    """Whether its maker meant them to go with its FP8 weights."""

    def formats(
        self, *, keeps: bool, has_fp8: bool, has_block_fp8: bool, random: bool
    ) -> list[LinearFormat]:
        """Those that the checkpoint's weights may be in, each set up for this device."""
        rounds = has_block_fp8 and self.fp8_activations
        formats: list[LinearFormat] = [
            fp8.EightBitFormat(keeps, has_fp8, self.block, rounds),
            Fp4Format(keeps),
            PackedFormat(keeps, self.group_sizes),
        ]
        if self.packing:
            formats.append(QweightFormat(keeps, self.packing, self.group_sizes, self.symmetric))
        if random and self.encoding:
            block = (1, max(self.group_sizes)) if self.group_sizes else self.block
            ignored = modules_pattern(self.ignored)
            for encoding in {its for _, its in self.by_module} or {self.encoding}:
                targets = modules_pattern(one for one, its in self.by_module if its == encoding)
                formats.append(
                    RandomFormat(keeps, has_fp8, block, rounds, encoding, targets, ignored)
                )
        return [*formats, DenseFormat()]


def read_quantization(folder: Path, config: dict[str, Any]) -> Declared:
    """Refuses every format that the engine cannot read."""
    try:
        saved = _settings(folder, config)
        if "quantization" in saved:
            saved = {"quant_method": "modelopt"} | saved["quantization"]
        if saved.get("quant_method") == "mxfp4" and config.get("model_type") == "gpt_oss":
            return Declared(mxfp4_experts=True)
        return _read(saved) if saved else Declared()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The quantization settings in {folder} are malformed ({error!r}). Restore the "
            "config.json that came with the weights."
        ) from error


def _settings(folder: Path, config: dict[str, Any]) -> Any:
    for own in (config, config.get("text_config") or {}):
        if saved := own.get("quantization_config") or own.get("compression_config"):
            return saved
    for name, method in _OLDER_FILES.items():
        if saved := read_json_if_present(folder / name):
            return {"quant_method": method} | saved
    return {}


def _ignored(saved: dict[str, Any]) -> tuple[str, ...]:
    return tuple(module for key in _IGNORE_LISTS for module in saved.get(key) or ())


def _read_qweight(saved: dict[str, Any], method: str) -> Declared:
    """AWQ and GPTQ, which auto-round writes too."""
    overrides = (saved.get("dynamic") or {}) | (saved.get("extra_config") or {})
    settings = [saved, *filter(None, overrides.values())]
    widths = {int(one.get("bits") or one.get("w_bit") or 4) for one in settings} - {4, 16, 32}
    if widths:
        raise Unreadable(f"is quantized with {method} to {min(widths)} bits")
    if saved.get("desc_act") and not saved.get("static_groups") and saved.get("group_size") != -1:
        raise Unreadable(ACTIVATION_ORDER)
    if rotation := next(filter(saved.get, ("rotation_config", "spinquant_config")), None):
        raise Unreadable(_ROTATES.format(rotation))
    layout = {
        "awq": saved.get("version") or saved.get("format") or "gemm",
        "gptq": saved.get("checkpoint_format") or saved.get("format") or "gptq",
        "auto-round": saved.get("packing_format") or saved.get("backend"),
    }[method]
    if layout == "auto_round:llm_compressor":
        return _read_auto_round_fp4(settings)
    if (packing := _PACKINGS.get(str(layout).lower())) is None or saved.get("is_marlin_format"):
        raise Unreadable(f"is quantized with {method} in the layout {layout}")
    sizes = (int(one.get("group_size") or one.get("q_group_size") or 0) for one in settings)
    group_sizes = frozenset(size for size in sizes if size > 0)
    symmetric = method != "awq" and bool(saved.get("sym", True))
    # GPTQModel leaves out what follows `-:`, and auto-round what it gives 16 bits.
    ignored = [f"re:{name[2:]}" for name in overrides if name.startswith("-:")]
    ignored += [name for name, own in overrides.items() if int((own or {}).get("bits") or 4) > 4]
    return Declared(
        "int4",
        None,
        group_sizes,
        packing,
        symmetric=symmetric,
        ignored=(*_ignored(saved), *ignored),
    )


def _read_auto_round_fp4(settings: list[dict[str, Any]]) -> Declared:
    """Takes the checkpoint's settings, and then those of the layers that differ."""
    usual = settings[0].get("data_type")
    types = {one.get("data_type", usual) for one in settings if int(one.get("bits") or 4) == 4}
    if others := types - _AUTO_ROUND_FP4.keys():
        raise Unreadable(f"is quantized with auto-round to {others.pop()}")
    return Declared(_AUTO_ROUND_FP4[usual])


def _read(saved: dict[str, Any]) -> Declared:
    method = (saved.get("quant_method") or "").lower()
    algorithm = (saved.get("quant_algo") or "").upper()
    if method in ("awq", "gptq", "auto-round"):
        return _read_qweight(saved, method)
    groups = [_group(*named) for named in (saved.get("config_groups") or {}).items()]
    layers = saved.get("quantized_layers") or {}
    groups += layers.values()
    algorithms = [algorithm, *(group.get("quant_algo", "").upper() for group in groups)]
    algorithms = [name for name in algorithms if name not in ("", "MIXED_PRECISION")]
    schemes = [group["weights"] for group in groups if group.get("weights")]
    if not (groups or algorithm or method in _FP8_METHODS + _CACHE_ONLY_METHODS):
        # Older bitsandbytes checkpoints name no method, and nor do MLX's.
        unnamed = "bitsandbytes" if "load_in_8bit" in saved else "a method that it does not name"
        raise Unreadable(f"is quantized with {method or unnamed}")
    encodings = [*map(_algorithm_encoding, algorithms), *map(_scheme_encoding, schemes)]
    if method in _FP8_METHODS:
        encodings.append("fp8")
    if (saved.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unreadable("packs sparse weights (sparsity_config)")
    for transform in ((saved.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(step["location"] not in _FOLDED_INTO_WEIGHTS for step in transform["apply"]):
            raise Unreadable(_ROTATES.format("transform_config"))
    blocks = [saved.get("weight_block_size"), *(one.get("block_structure") for one in schemes)]
    sizes = {_block(block) for block in blocks if block}
    if len(sizes) > 1:
        raise Unreadable("has blocks of several sizes")
    by_blocks = any(name.startswith(("FP8_PB", "FP8_BLOCK")) for name in algorithms)
    group_sizes = {int(one.get("group_size") or 0) for one in schemes if one["type"] == "int"}
    group_sizes |= {_PRESET_GROUP_SIZE for name in algorithms if _PRESETS.get(name) == "int4"}
    inputs = (group.get("input_activations") or {} for group in groups)
    fp8_activations = (
        method in _FP8_METHODS
        or any(name.startswith("FP8") and not name.endswith("_WO") for name in algorithms)
        or any((one.get("type"), one.get("num_bits")) == ("float", 8) for one in inputs)
    )
    return Declared(
        max(encodings, key=encodings.count, default=None),
        next(iter(sizes), _MODELOPT_BLOCK if by_blocks else None),
        frozenset(size for size in group_sizes if size > 0),
        ignored=_ignored(saved),
        by_module=tuple(
            (module, _algorithm_encoding(name.upper()))
            for module, own in layers.items()
            if (name := own.get("quant_algo"))
        ),
        fp8_activations=fp8_activations,
    )


def _group(name: str, group: Any) -> Any:
    """In compressed-tensors, a list of targets means the preset that the group is named after."""
    return {"quant_algo": name} if isinstance(group, list) else group


def _algorithm_encoding(name: str) -> Encoding:
    known = (encoding for start, encoding in _ALGORITHMS.items() if name.startswith(start))
    if (encoding := next(known, _PRESETS.get(name))) is None:
        raise Unreadable(f"is quantized with {name}")
    return encoding


def _scheme_encoding(scheme: dict[str, Any]) -> Encoding:
    kind, bits = scheme.get("type"), scheme.get("num_bits")
    group, symmetric = max(scheme.get("group_size") or 0, 0), scheme.get("symmetric", True)
    if scheme.get("actorder") in (True, "group", "dynamic"):
        raise Unreadable(ACTIVATION_ORDER)
    if (kind, bits) == ("int", 4):
        return "int4"
    if (kind, bits) == ("int", 8) and symmetric:
        return "int8"
    if (encoding := _SCHEMES.get((kind, bits, group))) is None or not symmetric:
        details = f" in groups of {group}" * bool(group) + " with zero points" * (not symmetric)
        raise Unreadable(f"is quantized with {bits}-bit {kind} weights{details}")
    return encoding


def _block(saved: Any) -> tuple[int, int]:
    rows, columns = map(int, saved.split("x") if isinstance(saved, str) else saved)
    if min(rows, columns) < 1:
        raise ValueError(f"a block of {saved}")
    return rows, columns
