"""Hands LoRA adapters to the Executor."""

from dataclasses import dataclass, replace

from tgi_trtllm import _native
from tgi_trtllm._contract import Adapter
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.lora import LoraShapes


@dataclass(frozen=True)
class Loras:
    shapes: LoraShapes
    max_loras: int
    max_rank: int
    bfloat16: bool

    @staticmethod
    def of(model: Model, engine: TrtEngine, options: BackendOptions) -> "Loras":
        described = replace(model, config=model.config["pretrained_config"])
        return Loras(
            LoraShapes.of(described, engine.tensor_parallel),
            options.max_loras,
            options.max_lora_rank or engine.max_lora_rank,
            engine.dtype == "bfloat16",
        )

    def limits(self) -> dict[str, int]:
        """`LoraLimits` in `backends/trtllm/src/config.rs`."""
        modules = self.shapes.layers * len(self.shapes.sizes)
        return {"max_loras": self.max_loras, "max_rank": self.max_rank, "modules": modules}

    def load(self, executor: _native.Executor, adapter: Adapter) -> None:
        # It imports PyTorch, which this backend otherwise does without.
        from tgi_trtllm._backends.trt_adapters import UniformAdapter

        uniform = UniformAdapter.read(adapter, self.shapes, self.max_rank)
        executor.load_lora(adapter.id, *uniform.packed(bfloat16=self.bfloat16), self.bfloat16)
