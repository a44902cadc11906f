"""What transformers computes, as the independent source of expected values."""

from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Greedy(NamedTuple):
    ids: list[int]
    """The new tokens, with the EOS token if there is one."""
    logprobs: list[float]
    text: str


class Reference:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    @torch.inference_mode()
    def logprobs(self, ids):
        """Row i is the distribution of the token that follows `ids[: i + 1]`."""
        return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)

    @torch.inference_mode()
    def greedy(self, prompt, max_new_tokens):
        prompt_ids = self.tokenizer(prompt).input_ids if isinstance(prompt, str) else list(prompt)
        inputs = torch.tensor([prompt_ids])
        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=False,
            max_new_tokens=max_new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0, len(prompt_ids) :].tolist()
        logprobs = [
            logits[0].log_softmax(-1)[id].item()
            for logits, id in zip(output.logits, ids, strict=True)
        ]
        return Greedy(ids, logprobs, self.tokenizer.decode(ids, skip_special_tokens=True))
