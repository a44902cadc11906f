"""The model in transformers, in float32 on the CPU."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from tgi_trtllm._images.families import family_of
from tgi_trtllm._images.processor import load_processor
from tgi_trtllm._model.adapters import CONFIG_FILE, WEIGHTS_FILE
from tgi_trtllm._model.model import Model

Factors = dict[str, tuple[Tensor, Tensor]]
"""Each module's A and B."""

_RANK = 8
_ADAPTER_STRENGTH = 0.15
"""Of the weights' own spread: enough to change answers, and not to turn them into noise."""


class Reference:
    def __init__(self, model: Model) -> None:
        disable_progress_bar()
        self.tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_folder)
        family = family_of(model)
        self.processor: Any = family and load_processor(
            family, model.folder, model.tokenizer_folder, {}
        )
        kind = AutoModelForImageTextToText if family else AutoModelForCausalLM
        self._model = kind.from_pretrained(model.folder, dtype=torch.float32)
        self._model.requires_grad_(False)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text).input_ids)

    def logits(self, prompt: Sequence[int], answer: Sequence[int]) -> Tensor:
        """Row i is what the model says before `answer[i]`, given the answer's own earlier tokens.
        So a near tie that falls the other way on a GPU spoils nothing after it."""
        rows: Tensor = self._model(torch.tensor([[*prompt, *answer[:-1]]])).logits[0]
        return rows[len(prompt) - 1 :]

    def chat_logits(
        self, messages: Any, image: Any, answer: Sequence[int]
    ) -> tuple[list[int], Tensor]:
        """For a chat with one image: its prompt's ids, and rows as `logits` gives."""
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        inputs = self.processor(
            text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
        prompt, given = (
            inputs["input_ids"][0].tolist(),
            torch.tensor([answer[:-1]], dtype=torch.int64),
        )
        for name, value in inputs.items():
            if name.endswith("token_type_ids"):
                inputs[name] = torch.cat([value, torch.zeros_like(given)], dim=1)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], given], dim=1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        return prompt, self._model(**inputs).logits[0, len(prompt) - 1 :]

    def random_adapter(self, folder: Path, seed: int) -> Factors:
        """Saves one for every linear layer of the decoder, as PEFT would."""
        generator, factors = torch.Generator().manual_seed(seed), {}
        decoder = set(self._model.get_decoder().modules())
        for name, layer in self._model.named_modules():
            if isinstance(layer, torch.nn.Linear) and layer in decoder and name != "lm_head":
                a = torch.randn(_RANK, layer.in_features, generator=generator) / _RANK**0.5
                b = torch.randn(layer.out_features, _RANK, generator=generator)
                factors[name] = a, b * layer.weight.std() * _ADAPTER_STRENGTH
        tensors = {
            f"base_model.model.{name}.lora_{factor}.weight": tensor
            for name, pair in factors.items()
            for factor, tensor in zip("AB", pair, strict=True)
        }
        folder.mkdir()
        save_file(tensors, folder / WEIGHTS_FILE)
        (folder / CONFIG_FILE).write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))
        return factors

    @contextmanager
    def adapted(self, factors: Factors) -> Iterator[None]:
        hooks = [
            self._model.get_submodule(name).register_forward_hook(
                lambda _layer, inputs, output, a=a, b=b: output + inputs[0] @ a.T @ b.T
            )
            for name, (a, b) in factors.items()
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
