"""A small model to capture, with transformers' states as the reference."""

import json
import resource
from contextlib import contextmanager

import torch
from safetensors.torch import load_file

import tgi_trtllm
from tests.embedded.checkpoints import save_random
from tests.embedded.driving import random_prompt

DEPTH = 12
LAYERS = (2, 6, 9)
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def id_rows(count=6):
    """They share a prefix of several pages."""
    shared = random_prompt(40)
    return [{"input_ids": shared + random_prompt(1 + 9 * row, row + 1)} for row in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def listed(result):
    return {*result.other_names, *(name for sample in result.samples for name in sample.names)}


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Target:
    def __init__(self, folder):
        from tokenizers import Tokenizer, decoders, models

        self.folder = folder
        self.model = save_random(folder, "llama", num_hidden_layers=DEPTH, eos_token_id=128)
        # One token for each character.
        self.tokenizer = Tokenizer(models.BPE({chr(id): id for id in range(128)}, []))
        self.tokenizer.decoder = decoders.Fuse()
        self.tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))

    def capture(self, rows, output, **options):
        options = {"device": "cpu", "max_batch_prefill_tokens": 48} | options
        return tgi_trtllm.capture(self.folder, rows, output, **options)

    def states(self, ids, layers=LAYERS):
        """Those that enter `layers`, side by side, and the last, before and after its norm."""
        before = []
        with self.model.model.norm.register_forward_pre_hook(lambda _, x: before.append(x[0][0])):
            states = self.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer][0] for layer in layers], dim=1), before[0], states[-1][0]

    def assert_samples(self, result, rows, format, folder, layers=LAYERS, final_layer=True):
        assert [sample.row for sample in result.samples] == list(range(len(rows)))
        assert files_under(folder) == listed(result)
        for sample, row in zip(result.samples, rows, strict=True):
            path, ids = folder / sample.names[0], torch.tensor(row["input_ids"])
            inner, raw, normed = self.states(row["input_ids"], layers)
            expected = {"input_ids": ids, "loss_mask": torch.ones_like(ids)}
            if format == "speculators":
                assert path == folder / "hidden_states" / f"hs_{sample.row}.safetensors"
                both = torch.cat([inner, raw], dim=1) if final_layer else inner
                expected = {"token_ids": ids, "hidden_states": both.unflatten(1, (-1, 96))}
            elif format == "specforge":
                assert path.suffix == ".ckpt"
                expected |= {"aux_hidden_state": inner[None]}
                expected |= {"hidden_state": normed[None]} if final_layer else {}
            else:
                assert path.suffix == ".pt"
                expected |= {"aux_hidden_states": inner}
                expected |= {"hidden_states": normed} if final_layer else {}
            saved = load_file(path) if format == "speculators" else torch.load(path)
            torch.testing.assert_close(saved, expected, atol=1e-2, rtol=1e-3)
