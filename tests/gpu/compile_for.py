"""Compiles the kernels for GPUs that are not here, and checks that they would fit.

    python -m tests.gpu.compile_for [--shapes NAME,...] [--lora-rank RANK] [CAPABILITY ...]

A few layers of each shape run on tensors that have no data, at every batch size at which a kernel
changes. So a layer that would wait for the device, and break a CUDA graph, fails here too.
"""

import argparse
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.h100.model import CONFIG
from benchmarks.h100.shapes import SHAPES
from tgi_trtllm._embedded.cache.specs import CacheLayout
from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.embedding import look_up
from tgi_trtllm._embedded.kernels.ngram import draft_ngrams
from tgi_trtllm._embedded.kernels.operands import FP8, BlockScaled
from tgi_trtllm._embedded.kernels.rope import rotate
from tgi_trtllm._embedded.kernels.sample import sample
from tgi_trtllm._embedded.kernels.sample.reference import SamplerInput
from tgi_trtllm._embedded.kernels.staging import stage
from tgi_trtllm._embedded.kernels.staging.reference import Pieces
from tgi_trtllm._embedded.parallel import ONE_RANK
from tgi_trtllm._embedded.step import Capacity
from tgi_trtllm._embedded.weights.lora import LoraBank
from tgi_trtllm._embedded.worker import loading
from tgi_trtllm._embedded.worker.adapters import LORA_SIZES, AdapterStore
from tgi_trtllm._embedded.worker.batch import ATTENTION_SIZES, Shape
from tgi_trtllm._embedded.worker.state import DeviceState

SHARED_KIB = {"8.0": 163, "8.6": 99, "8.9": 99, "9.0": 227, "12.0": 99}
"""The most that a program can have, from CUDA's programming guide."""
MODELS = SHAPES | {"llama-8b": CONFIG}
MODELS["other-kernels"] = {}
LAYERS, PROCESSORS = 6, 128
NO_DATA = torch.device("meta")


def launch_other_kernels(gpu, dtype):
    """Those that no native forward pass has."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=NO_DATA)

    ids = empty(2, dtype=torch.int64)
    for kind in (dtype, torch.float32):
        how = SamplerInput(empty(2, 4, dtype=torch.float32), ids, ids)
        sample(gpu, empty(2, 262_144, dtype=kind), how)
    draft_ngrams(gpu, empty(2, 4096, dtype=torch.int32), ids, ids, empty(2, 4, dtype=torch.int64))
    pieces = Pieces([empty(4, 8, 2048)])
    for gather in (False, True):
        stage(gpu, pieces, ids, empty(2, pieces.entry_bytes, dtype=torch.uint8), gather=gather)
    rotate(gpu, empty(2, 32, 128), empty(2, 8, 128), empty(2, 128), empty(2, 128))
    pairs, scales = empty(8, 1440, dtype=torch.uint8), empty(8, 180, dtype=torch.uint8)
    for table in (
        BlockScaled(pairs, empty(8, 23), (1, 128), empty(8, 23, dtype=torch.uint8)),
        BlockScaled(pairs, scales.view(FP8), (1, 16), row_scales=empty(8, 1, dtype=torch.float32)),
        BlockScaled(empty(8, 2880, dtype=FP8), empty(8, 1, dtype=torch.float32), (1, 4096)),
    ):
        look_up(gpu, table, ids, dtype)


def faults(capability, config, lora_rank=0):
    major, minor = map(int, capability.split("."))
    limit, launch, found = SHARED_KIB[capability] * 1024, JITFunction.run, set()
    target = GPUTarget("cuda", 10 * major + minor, 32)
    # Triton keeps compiled kernels by device, so each capability is another.
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def only_compile(kernel, *args, warmup, **options):
        if (shared := launch(kernel, *args, warmup=True, **options).metadata.shared) > limit:
            found.add(f"{kernel.fn.__module__}.{kernel.fn.__name__} needs {shared} shared bytes")

    def only_compile_cuda(kernel, grid, *arguments):
        kernel.compile()
        if kernel.shared_bytes > limit:
            found.add(f"{kernel.file} needs {kernel.shared_bytes} shared bytes")

    def no_values(name, shape, dtype, device):
        return (
            torch.ones(shape) if shape == (1,) else torch.empty(shape, dtype=dtype, device=device)
        )

    card = SimpleNamespace(
        major=major,
        minor=minor,
        shared_memory_per_block_optin=limit,
        multi_processor_count=PROCESSORS,
    )
    with (
        torch.inference_mode(),
        patch("torch.cuda.get_device_properties", lambda device: card),
        patch("tgi_trtllm._embedded.weights.tensors.random_tensor", no_values),
        patch("tgi_trtllm._embedded.weights.formats.random.random_tensor", no_values),
        patch.object(JITFunction, "run", only_compile),
        patch.object(Kernel, "__call__", only_compile_cuda),
    ):
        gpu, dtype = Gpu.of(NO_DATA), getattr(torch, config.get("torch_dtype", "bfloat16"))
        if not config:
            launch_other_kernels(gpu, dtype)
            return found
        settings = SimpleNamespace(device=NO_DATA, gpu=gpu, dtype=dtype, cache_dtype=dtype)
        vars(settings).update(
            has_fp8=gpu.has_fp8, quantize=None, random_weights=True, trust_remote_code=False
        )
        config = config | {"num_hidden_layers": LAYERS}
        bank = LoraBank(8, lora_rank, NO_DATA, dtype, ["experts"]) if lora_rank else None
        model = loading._load_model(Path(__file__).parent, config, settings, ONE_RANK, bank)
        if bank:
            bank.allocate()
            store = AdapterStore(bank, 1, 4096)
        layout = CacheLayout.of([layer.cache_spec for layer in model.attention], model.recurrent)
        state = DeviceState(layout, Capacity(1, 4096, 1, 16), settings)
        for tokens in LORA_SIZES if bank else sorted(ATTENTION_SIZES | model.kernel_sizes):
            shape = Shape.padded(tokens)
            packed = torch.from_numpy(shape.blank(state.padding_slot)).to(NO_DATA)
            batch = state.batch(packed, shape)
            batch.adapters = bank and store.for_batch(tokens, store.reaches[-1])
            model.forward(batch)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capabilities", nargs="*", default=SHARED_KIB)
    parser.add_argument("--shapes", default=",".join(MODELS))
    parser.add_argument("--lora-rank", type=int, default=0, help="the pass with adapters")
    options, failed = parser.parse_args(), False
    for capability in options.capabilities:
        for name in options.shapes.split(","):
            found = faults(capability, MODELS[name], options.lora_rank)
            print(capability, name, "; ".join(sorted(found)) or "fits", flush=True)
            failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
