"""Has PEFT write adapters for random checkpoints, and say what they should answer.

    python -m tests.embedded.peft_writer FOLDER ...

Each folder is named after a variant. It gets the checkpoint, and a folder for each of `STYLES` with
an adapter and PEFT's log probabilities for `TOKENS`. This is a process of its own, because
transformers behaves differently once it can import PEFT.
"""

import random
import sys
from pathlib import Path

import torch

from tests.embedded.checkpoints import random_model

TOKENS = random.Random(0).choices(range(200), k=70)
_STACKED = ["experts.gate_up_proj", "experts.down_proj"]
STYLES = {
    "everything": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "patterns": {
        "r": 8,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": r".*\.(v_proj|o_proj|kv_b_proj|in_proj_[za]|embed_tokens)|lm_head",
        "rank_pattern": {r"layers\.1\..*o_proj": 20, "o_proj": 3, "experts.down_proj": 5},
        "alpha_pattern": {
            "v_proj": 7,
            "lm_head": 2,
            "embed_tokens": 5,
            r"^model\.layers\.2\..*": 1.5,
        },
    },
}
_PARAMETERS = {"everything": _STACKED, "patterns": _STACKED[1:]}


def write(model, folder, **settings):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(**settings)).eval().requires_grad_(False)
    for name, tensor in adapted.named_parameters():
        if "lora_" in name:
            tensor.normal_(std=0.08)
    adapted.save_pretrained(folder)
    logits = adapted(torch.tensor([TOKENS])).logits[0]
    torch.save(logits.log_softmax(-1), folder / "logprobs.pt")


def main():
    for folder in map(Path, sys.argv[1:]):
        random_model(folder.name).save_pretrained(folder)
        for style, settings in STYLES.items():
            model = random_model(folder.name)
            has_experts = any(name.endswith(_STACKED[0]) for name, _ in model.named_parameters())
            parameters = _PARAMETERS[style] if has_experts else None
            write(model, folder / style, **settings, target_parameters=parameters)


if __name__ == "__main__":
    main()
