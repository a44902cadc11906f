"""vLLM 0.26.0 on one of the shapes of `families`, with the same loads and as even a routing.

    python -m benchmarks.h100.peer SHAPE

It needs an environment that has vLLM. The engine runs in this process, so its figures pay for
neither HTTP nor detokenizing. Nothing is downloaded.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partialmethod
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.h100.families import COUNTED_PROMPT_TOKENS, LOADS
from benchmarks.h100.figure import Figure
from benchmarks.h100.shapes import SHAPES, config_of, experts_of
from tgi_trtllm._bench.workload import Workload
from tgi_trtllm._embedded.weights.checkpoint import RANDOM_EMBEDDING_GAIN

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Greedy decoding does not use it.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Where this file's patches reach the model.
}
_ARCHITECTURES = {
    "gpt_oss": "GptOssForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
}
# Streams and prompt tokens. Triton compiles a kernel anew for each range of sizes.
_WARM_UP = (1, 128), (1, 301), (1, 601), (1, 1024), (1, 1101), (2, 1051), (4, 1051), (18, 1024)


def measure_peer(name: str, config: dict[str, Any], **options: Any) -> Iterator[Figure]:
    """`options` are further arguments of vLLM's `LLM`."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    config, needed = _for_vllm(config)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with patch.object(DummyModelLoader, "load_weights", lambda _, model, __: _fill(model)):
            llm = LLM(
                folder,
                skip_tokenizer_init=True,
                load_format="dummy",
                # Its defaults for these ask for more cache than the larger shapes leave room for.
                max_model_len=4096,
                max_num_seqs=max(streams for streams, _, _ in LOADS),
                **{"gpu_memory_utilization": 0.95} | needed | options,
            )
        for streams, length in _WARM_UP:
            _generate(llm, streams, (length, 3))
        for streams, lengths, _ in LOADS:
            runs = 2 if streams <= 8 else 1
            rates = [_generate(llm, streams, lengths) for _ in range(runs)]
            label = "one stream" if streams == 1 else f"{streams} at once"
            note = "runs: " + ", ".join(f"{rate:,.0f}" for rate in rates)
            label = f"vLLM, {name}, {label}, {lengths[0]}/{lengths[1]}"
            yield Figure(label, max(rates), "tokens/s", note)
        if routing := experts_of(name):
            experts, top_k = routing
            for streams, _, _ in LOADS[1:]:
                tokens, count = _distinct_experts(llm, streams, top_k)
                even = experts * (1 - (1 - top_k / experts) ** tokens)
                note = f"of a layer's {experts} (even routing: {even:.1f})"
                yield Figure(f"vLLM, {name}, a step of {tokens} tokens", count, "experts", note)


def _for_vllm(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config in its published form, and the options without which it does not start."""
    kind, options = config["model_type"], {}
    if kind.startswith("qwen3_5"):
        unquantized = [
            f"model.language_model.layers.{layer}.{module}"
            for layer in range(config["num_hidden_layers"])
            for module in ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate")
        ]
        text = config | {
            "mamba_ssm_dtype": "float32",
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000_000,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        }
        quantization = text.pop("quantization_config")
        config = {
            "model_type": kind.removesuffix("_text"),
            "text_config": text,
            "quantization_config": quantization
            | {"activation_scheme": "dynamic", "modules_to_not_convert": unquantized},
        }
        options["language_model_only"] = True
        if not find_spec("flashinfer"):
            options["gdn_prefill_backend"] = "triton"
    elif kind == "gemma4_text":
        # Newer transformers moves these into per-layer configs, which vLLM does not read.
        config = config | {"per_layer_config": None}
        moved = "global_head_dim", "num_global_key_value_heads"
        options["hf_overrides"] = {key: config[key] for key in moved}
        if not find_spec("quack"):  # FlashAttention 4 needs it.
            options["attention_backend"] = "TRITON_ATTN"
    return config | {"architectures": [_ARCHITECTURES[kind]]}, options


@torch.no_grad()
def _fill(model: torch.nn.Module) -> None:
    """As `--random-weights` does. With vLLM's own dummies, all tokens choose the same experts."""
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        if weight.dtype == torch.uint8:
            weight.fill_(127 - 7) if "scale" in name else weight.random_()
        elif weight.dtype == torch.float8_e4m3fn:
            weight.copy_(torch.empty_like(weight, dtype=torch.bfloat16).normal_(std=0.02 * 2**10))
        elif "weight_scale" in name:
            weight.fill_(2**-10)
        elif name.endswith("e_score_correction_bias"):
            weight.zero_()
        elif weight.dim() == 1 and name.endswith(".weight"):
            weight.fill_(1)
        elif weight.is_floating_point() and "scale" not in name:
            weight.normal_(std=0.02)
    for name, weight in weights.items():
        if name.endswith(("embed_tokens.weight", "embedding.weight")):
            weight.mul_(RANDOM_EMBEDDING_GAIN)
    if model.config.tie_word_embeddings:
        # The head has the gain too, and capped logits would all be equal.
        weights["model.norm.weight"].div_(RANDOM_EMBEDDING_GAIN)


def _generate(llm: Any, streams: int, lengths: tuple[int, int]) -> float:
    """Output tokens a second, with the prompts' time."""
    from vllm import SamplingParams

    work = Workload(*lengths, requests=streams)
    prompts = [{"prompt_token_ids": prompt} for prompt in work.prompts(0)]
    greedy = SamplingParams(
        temperature=0, max_tokens=work.output_tokens, ignore_eos=True, detokenize=False
    )
    start = time.perf_counter()
    answers = llm.generate(prompts, greedy, use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(answer.outputs[0].token_ids) for answer in answers) / seconds


def _distinct_experts(llm: Any, streams: int, top_k: int) -> tuple[int, float]:
    """The tokens of the largest decode step, and a layer's mean count in such steps. It runs
    without graphs, where the host can look at each layer's routing."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    counts: dict[int, list[int]] = {}
    apply = MoERunner._apply_quant_method

    def counting(layer: Any, *, router_logits: torch.Tensor, **kwargs: Any) -> Any:
        if not router_logits.isfinite().all():
            raise RuntimeError(f"The router's logits in {layer.layer_name} are not finite.")
        chosen = router_logits.topk(top_k).indices
        counts.setdefault(len(chosen), []).append(len(chosen.unique()))
        return apply(layer, router_logits=router_logits, **kwargs)

    dispatch = "_determine_batch_execution_and_padding"
    eager = partialmethod(getattr(GPUModelRunner, dispatch), force_eager=True)
    with (
        patch.object(MoERunner, "_apply_quant_method", counting),
        patch.object(GPUModelRunner, dispatch, eager),
    ):
        _generate(llm, streams, (min(COUNTED_PROMPT_TOKENS // streams, 1024), 12))
    tokens = max(size for size in counts if size <= streams)
    return tokens, mean(counts[tokens])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [name for name, shape in SHAPES.items() if shape["model_type"] in _ARCHITECTURES]
    parser.add_argument("shape", choices=names)
    name = parser.parse_args().shape
    for figure in measure_peer(name, config_of(name)):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
