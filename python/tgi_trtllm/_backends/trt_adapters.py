"""A PEFT adapter in the one form that TensorRT-LLM applies exactly.

The library's own reader takes no notice of `alpha_pattern`, and skips the tensors that it has no
place for. So it gets every module of every layer, all of one rank, with the scale already in B.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import pad

from tgi_trtllm._contract import Adapter
from tgi_trtllm._embedded.weights.peft import SavedAdapter, Update
from tgi_trtllm._model.adapters import CONFIG_FILE, WEIGHTS_FILE
from tgi_trtllm._trt_engines.lora import LoraModule, LoraShapes


@dataclass(frozen=True)
class UniformAdapter:
    rank: int
    updates: dict[tuple[int, LoraModule], Update]
    """By layer and module."""

    @staticmethod
    def read(adapter: Adapter, shapes: LoraShapes, max_rank: int) -> "UniformAdapter":
        saved = SavedAdapter(Path(adapter.path), adapter.name, max_rank)
        found = {
            (layer, module): saved.linear([_name(layer, module)], outputs, inputs)
            or Update(torch.zeros(0, inputs), torch.zeros(outputs, 0))
            for layer in range(shapes.layers)
            for module, (outputs, inputs) in shapes.sizes.items()
        }
        saved.check_all_used()
        rank = max(len(a) for a, _ in found.values())
        padded = {
            key: Update(pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a))))
            for key, (a, b) in found.items()
        }
        return UniformAdapter(rank, padded)

    def save(self, folder: Path) -> None:
        """For the `LLM` API, which takes a folder."""
        tensors = {
            f"base_model.model.{_name(*key)}.lora_{factor}.weight": tensor.contiguous()
            for key, update in self.updates.items()
            for factor, tensor in zip("AB", update, strict=True)
        }
        save_file(tensors, folder / WEIGHTS_FILE)
        (folder / CONFIG_FILE).write_text(json.dumps({"r": self.rank, "lora_alpha": self.rank}))

    def packed(self, *, bfloat16: bool) -> tuple[list[int], bytes]:
        """For the Executor: `rows` and `weights` of `TgiLora` in `adapter/abi.h`."""
        rows = [field for layer, module in self.updates for field in (module.id, layer, self.rank)]
        dtype = torch.bfloat16 if bfloat16 else torch.float16
        flat = [torch.cat([a.flatten(), b.flatten()]).to(dtype) for a, b in self.updates.values()]
        weights = torch.nn.utils.rnn.pad_sequence(flat, batch_first=True)
        return rows, weights.view(torch.uint8).numpy().tobytes()


def _name(layer: int, module: LoraModule) -> str:
    return f"model.layers.{layer}.{module.path}"
