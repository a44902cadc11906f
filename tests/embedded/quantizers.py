"""Has each format's own tool quantize a checkpoint, and unpack it again for transformers.

    python -m tests.embedded.quantizers FOLDER ...

Each folder has a dense checkpoint, and is named after the format. It gets a `quantized` folder, and
an `unpacked` one with the same weights in float32. This is a process of its own, because the tools
patch PyTorch and transformers as they are imported.

Every projection whose inputs fill their groups is quantized, and so are the head and each expert.
A comma and one of these may follow the format:

    stacked     experts that were saved in one tensor stay so
    scattered   the formats take turns at all matrices, and some experts' are left out
    symmetric   for GPTQ: in every layer
    exported    the format is a config of Model Optimizer's, which writes the whole folder
"""

import json
import re
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d

GROUP = 32
_PROJECTION = re.compile(r"(_proj\w*|\.w[123]|lm_head)\.weight$")
_STACK = re.compile(r"(.*?)(?:\.experts)?\.(gate_up_proj|down_proj|(?:in|out)put_linear\.weight)")


def linear_of(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


def group_parameters(weight, symmetric):
    groups = weight.unflatten(1, (-1, GROUP))
    if symmetric:
        return (groups.abs().amax(-1) / 7).half().float(), 8
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
    return scales, (-groups.amin(-1) / scales).round()


def awq(weight):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    scales, zeros = (x.T.contiguous() for x in group_parameters(weight, symmetric=False))
    packed = WQLinear_GEMM.from_linear(linear_of(weight), 4, GROUP, False, scales, zeros, "cpu")
    unpacked = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict(), unpacked.T


def gptq(weight, *, symmetric=False, version=1):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    module = qlinear_torch_zp if version == 1 else qlinear_torch
    packed = module.QuantLinear(4, GROUP, weight.shape[1], len(weight), False, g_idx=symmetric)
    packed.device = "cpu"
    packed.pack(linear_of(weight), *group_parameters(weight, symmetric), device="cpu")
    tensors = packed.state_dict()
    if symmetric:  # With it, the tool can only run square weights.
        del packed.g_idx
    return tensors, packed.float()(torch.eye(weight.shape[1])).T


def compressed_scheme(preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if "A16" in preset:
        scheme.weights.group_size = GROUP
    return scheme


def compressed(weight, preset):
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    linear, scheme = linear_of(weight), compressed_scheme(preset)
    initialize_module_for_quantization(linear, scheme)
    overall = None
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    down, across = (1, *linear.weight_scale.shape)[-2:]
    block = scheme.weights.block_structure or (len(weight) // down, weight.shape[1] // across)
    least, most = (
        sign * max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    scales, zeros = calculate_qparams(least, most, scheme.weights, overall)
    linear.weight_scale.copy_(scales.view_as(linear.weight_scale))
    linear.weight_zero_point.copy_(zeros.view_as(linear.weight_scale))
    compress_module(linear)
    tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
    decompress_module(linear)
    return tensors, linear.weight


def modelopt_nvfp4(weight):
    # Model Optimizer still imports TorchScript, which PyTorch has dropped.
    torch.jit.script = lambda function: function
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    unpacked = packed.dequantize(
        torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16}
    )
    return tensors | {"input_scale": torch.tensor(1.0)}, unpacked


def recipe(name):
    """What config.json declares, and the tools that take turns at the layers."""
    qweight = {"bits": 4, "group_size": GROUP}
    match name.split("+"):
        case ["awq"]:
            return qweight | {"quant_method": "awq", "version": "GEMM"}, [awq]
        case ["gptq"]:
            return qweight | {"quant_method": "gptq"}, [gptq, partial(gptq, symmetric=True)]
        case ["gptq_v2"]:
            declared = qweight | {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
            return declared, [partial(gptq, version=2)]
        case ["modelopt"]:
            return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, [modelopt_nvfp4]
        case presets:
            groups = {one: compressed_scheme(one).model_dump(mode="json") for one in presets}
            declared = {"quant_method": "compressed-tensors", "config_groups": groups}
            return declared, [partial(compressed, preset=one) for one in presets]


def split_experts(name, stack):
    """Each expert's matrices, [outputs, inputs], as views. They have the names that auto-round and
    Model Optimizer give them."""
    prefix, which = _STACK.fullmatch(name).groups()
    for expert, matrix in enumerate(stack):
        module = f"{prefix}.experts.{expert}"
        if which in ("down_proj", "output_linear.weight"):
            yield f"{module}.down_proj", matrix
        else:
            yield from zip(
                (f"{module}.gate_proj", f"{module}.up_proj"), matrix.chunk(2), strict=True
            )


def split_gpt_oss(name, stack):
    """The same, for a stack or its biases."""
    prefix, which = _STACK.fullmatch(name.removesuffix("_bias")).groups()
    for expert, matrix in enumerate(stack.mT if stack.dim() == 3 else stack):
        module = f"{prefix}.experts.{expert}"
        if which == "down_proj":
            yield f"{module}.down_proj", matrix
        else:
            yield from ((f"{module}.gate_proj", matrix[::2]), (f"{module}.up_proj", matrix[1::2]))


def pack(dense, tools, option, is_gpt_oss):
    """Overwrites `dense` with what the tools unpack."""
    quantized, turns = {}, cycle([*tools, None])

    def save(module, weight):
        layer = int(module.split(".")[2]) if "layers" in module else 0
        tool = next(turns) if option == "scattered" else tools[layer % len(tools)]
        if option == "scattered" and "experts" not in module:
            tool = tool or tools[0]
        tensors, unpacked = {"weight": weight.clone()}, weight
        if tool and weight.shape[1] % GROUP == 0:
            tensors, unpacked = tool(weight.float().contiguous())
        weight.copy_(unpacked)
        return tensors

    def add(module, tensors):
        quantized.update({f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()})

    split = split_gpt_oss if is_gpt_oss else split_experts
    for name, weight in dense.items():
        if _STACK.fullmatch(name) and option == "stacked":
            each = [save(name, matrix) for matrix in weight]
            for suffix in each[0]:
                saved = name + f"_{suffix}".removeprefix("_weight")
                quantized[saved] = torch.stack([tensors[suffix] for tensors in each])
        elif _STACK.fullmatch(name):
            for module, matrix in split(name, weight):
                add(module, save(module, matrix))
        elif _STACK.fullmatch(name.removesuffix("_bias")):
            quantized |= {f"{module}.bias": bias.clone() for module, bias in split(name, weight)}
        elif weight.dim() == 2 and (_PROJECTION.search(name) or option == "scattered"):
            dense[name] = weight.to(torch.float32, copy=True)
            add(module := name.removesuffix(".weight"), save(module, dense[name]))
        else:
            quantized[name] = weight
    return quantized


def export(folder, dense, preset):
    """Model Optimizer's whole pipeline, which chooses the names, the layouts and the config."""
    torch.jit.script = lambda function: function
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.arange(200)[None]
    quantization.quantize(model, getattr(quantization, preset), lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder / "quantized")
    saved = load_file(folder / "quantized/model.safetensors")
    weights = {}
    for name, weight in dense.items():
        if name in saved:
            weights[name] = weight
        else:
            weights |= {f"{module}.weight": one for module, one in split_experts(name, weight)}
    for name, weight in weights.items():
        if (values := saved[name]).itemsize > 1:
            continue
        scale_name = f"{name}_weight_scale" if values.dim() == 3 else f"{name}_scale"
        scale = saved[scale_name]
        if values.dtype == torch.uint8:
            if values.dim() == 3:
                values, scale, weight = values.mT.contiguous(), scale.mT.contiguous(), weight.mT
            unpacked = NVFP4QTensor(weight.shape, torch.float32, values).dequantize(
                scale=scale, double_scale=saved[f"{scale_name}_2"], block_sizes={-1: 16}
            )
        else:
            unpacked = values.float() * scale.reshape(-1, *[1] * (values.dim() - 1))
        assert (unpacked - weight).norm() < 0.15 * weight.norm(), f"{name} was not understood"
        weight.copy_(unpacked)


def write(folder, tensors, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def quantize(folder):
    name, _, option = folder.name.partition(",")
    dense = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    if option == "exported":
        export(folder, dense, name)
    else:
        declared, tools = recipe(name)
        if option == "symmetric":
            tools = [partial(tools[0], symmetric=True)]
        quantized = pack(dense, tools, option, config["model_type"] == "gpt_oss")
        write(folder / "quantized", quantized, config | {"quantization_config": declared})
    write(folder / "unpacked", dense, config)


if __name__ == "__main__":
    # Model Optimizer goes last, so that its patches reach nothing else.
    for argument in sorted(sys.argv[1:], key=lambda name: name.endswith("exported")):
        quantize(Path(argument))
