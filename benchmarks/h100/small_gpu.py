"""Llama's shape in AWQ, read from a checkpoint, with no flag and only 12 GiB of the GPU free.

In 16 bits it takes 15 GiB, so starting at all shows that loading holds no widened model.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.served import run, throughput
from benchmarks.h100.shapes import config_of
from tests.support.server import Server

_GIB = 2**30
_CARD_BYTES = 12 * _GIB


def measure_small_gpu(llama: Path) -> Iterator[Figure]:
    import torch

    config = config_of("llama-8b-awq")
    model = save_model(llama.parent / "awq-checkpoint", config)
    file = save_random_awq(model / "model.safetensors", config, "cuda")
    torch.cuda.empty_cache()
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - _CARD_BYTES, dtype=torch.uint8, device="cuda"
    )
    with Server("--model-id", model, "--backend", "embedded") as server:
        held = float(server.wait_for_log(r"The weights take ([\d.]+) GiB")[1])
        saved = file.stat().st_size / _GIB
        note = f"{held:.2f} and {saved:.2f} GiB"
        yield Figure("AWQ in 12 GiB, weights over their file", 100 * (held / saved - 1), "%", note)
        cached = int(server.wait_for_log(r"The KV cache holds (\d+) tokens")[1])
        yield Figure("AWQ in 12 GiB, KV cache", cached, "tokens")
        yield throughput("AWQ in 12 GiB", run(server.url, (8000, 128), 8))
    del ballast
    file.unlink()


def save_random_awq(file: Path, config: dict[str, Any], device: str) -> Path:
    import torch
    from safetensors.torch import save_file

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    group = config["quantization_config"]["group_size"]
    linears = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }

    def words(rows: int, outputs: int) -> torch.Tensor:
        codes = torch.randint(256, (rows, outputs // 2), dtype=torch.uint8, device=device)
        return codes.view(torch.int32).cpu()

    tensors = {"model.norm.weight": torch.ones(hidden).half()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = (torch.randn(config["vocab_size"], hidden, device=device) / 50).half().cpu()
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{block}.{name}.weight"] = torch.ones(hidden).half()
        for name, (inputs, outputs) in linears.items():
            module, groups = f"{block}.{name}", inputs // group
            tensors[f"{module}.qweight"] = words(inputs, outputs)
            # Each zero is 7 or 8, since the codes have a mean of 7.5.
            tensors[f"{module}.qzeros"] = (words(groups, outputs) & 0x01111111) + 0x77777777
            tensors[f"{module}.scales"] = torch.full((groups, outputs), 2**-8).half()
    save_file(tensors, file)
    return file
