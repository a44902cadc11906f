"""Draws the stand-in Executor's tokens from the embedded engine, by the Executor's own rules."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tgi_trtllm._backends.grammar import xgrammar
from tgi_trtllm._contract import Adapter, Request, Sampling
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._options import BackendOptions

BANNED = -1e9
LARGEST_HALF = 65504
HOST_GIB = 0.25
LORA_MODULES = {
    1: "self_attn.q_proj",
    2: "self_attn.k_proj",
    3: "self_attn.v_proj",
    4: "self_attn.o_proj",
    5: "mlp.gate_proj",
    6: "mlp.down_proj",
    7: "mlp.up_proj",
}


class Constraint:
    """As in the Executor, a token reaches the matcher only when the next mask is wanted, and a mask
    after EOS throws."""

    def __init__(self, grammar, vocab_size):
        self._matcher = xgrammar.matcher(grammar)
        self._words = -(-vocab_size // 32)
        self._drawn = []

    def accept(self, token):
        self._drawn.append(token)

    def mask(self):
        while self._drawn:
            self._matcher.accept_token(self._drawn.pop(0), False)
        mask = np.empty(self._words, np.int32)
        self._matcher.fill_next_token_bitmask(mask, 0, False)
        return mask


class Row(NamedTuple):
    id: int
    logits: object
    """A view, to edit in place."""
    tokens: list
    prompt_length: int


def intercept_logits(engine, edit):
    """Calls `edit` with each step's rows, in the library's order: prompts first."""
    sampler = engine.worker._sampler
    sample = sampler.sample

    def edit_and_sample(logits, rows, *others):
        by_slot = {sequence.slot: sequence for sequence in engine._scheduler.running.values()}
        batch = [
            Row(one.id, logits[index], list(one.tokens), len(one.request.prompt))
            for index, slot in enumerate(rows.slots.tolist())
            if (one := by_slot.get(slot))
        ]
        edit(sorted(batch, key=lambda row: len(row.tokens) > row.prompt_length))
        return sample(logits, rows, *others)

    sampler.sample = edit_and_sample


def load_lora(engine, id, factors):
    """`factors` has each module's A and B, whose product is added as it is."""
    tensors = {
        f"{module}.lora_{name}.weight": tensor.clone()
        for module, pair in factors.items()
        for name, tensor in zip("AB", pair, strict=True)
    }
    ranks = {module: len(a) for module, (a, _) in factors.items()}
    with TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        config = {"rank_pattern": ranks, "alpha_pattern": ranks}
        Path(folder, "adapter_config.json").write_text(json.dumps(config))
        engine.load_adapter(Adapter(id, str(id), folder))


def unpack_lora(checkpoint, rows, weights, bfloat16):
    """A row holds A and then B, whose sizes are the model's."""
    rows = np.frombuffer(rows, np.int32).reshape(-1, 3).tolist()
    dtype = torch.bfloat16 if bfloat16 else torch.float16
    weights = torch.frombuffer(bytearray(weights), dtype=dtype).view(len(rows), -1)
    factors = {}
    with safe_open(checkpoint / "model.safetensors", "pt") as base:
        for (kind, layer, rank), row in zip(rows, weights, strict=True):
            module = f"model.layers.{layer}.{LORA_MODULES[kind]}"
            outputs, inputs = base.get_slice(f"{module}.weight").get_shape()
            a, b = row[: rank * (inputs + outputs)].split([rank * inputs, rank * outputs])
            factors[module] = a.view(rank, inputs), b.view(outputs, rank)
    return factors


def load_engine(checkpoint, options, windows):
    """An engine knows nothing of its checkpoint's sliding window."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    if not config.get("sliding_window"):
        return Engine.load(checkpoint, options)
    longest = options.max_total_tokens
    config["sliding_window"] = min([*windows, longest])
    for layer in range(len(config.get("layer_types", ()))):
        local = windows and windows[layer % len(windows)] < longest
        config["layer_types"][layer] = "sliding_attention" if local else "full_attention"
    with TemporaryDirectory() as folder:
        for path in checkpoint.glob("*.safetensors*"):
            Path(folder, path.name).symlink_to(path)
        Path(folder, "config.json").write_text(json.dumps(config))
        return Engine.load(Path(folder), options)


class Model:
    def __init__(
        self,
        checkpoint,
        batch_size,
        seq_len,
        step_tokens,
        kv_tokens,
        reuse,
        guided,
        windows,
        half_logits,
        max_lora_rank,
        has_host_tier,
        process,
    ):
        options = BackendOptions(
            device="cpu",
            max_batch_size=batch_size,
            max_total_tokens=seq_len,
            max_batch_prefill_tokens=step_tokens,
            max_batch_total_tokens=kv_tokens,
            prefix_caching=reuse,
            host_cache_gib=HOST_GIB if has_host_tier else 0,
            enable_lora=max_lora_rank > 0,
            max_lora_rank=max_lora_rank or None,
        )
        self._checkpoint, self._loras = Path(checkpoint), {0}
        self._engine = load_engine(Path(checkpoint), options, windows)
        self._half_logits, self._process = half_logits, process
        self._given, self._cached = {}, {}
        intercept_logits(self._engine, self._edit)
        if guided:
            vocabulary, tokenizer_json, stops = guided
            self._compiler = xgrammar.Compiler(
                {"vocabulary": vocabulary, "tokenizer_json": tokenizer_json, "eos_token_ids": stops}
            )

    def add(self, id, given):
        """Runs inside the forward pass, so a grammar that does not compile fails the batch."""
        constraint = None
        if given["guide"]:
            grammar = self._compiler.compile(*given["guide"])
            constraint = Constraint(grammar, self._engine.limits.vocab_size)
        adapter, *tensors = given["lora"] or (0,)
        if adapter not in self._loras:
            load_lora(self._engine, adapter, unpack_lora(self._checkpoint, *tensors))
            self._loras.add(adapter)
        filters = {name: given[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
        request = Request(
            id,
            given["prompt"],
            given["max_tokens"],
            min_new_tokens=given["min_tokens"],
            stop_token_ids=[given["end_id"]] if given["end_id"] >= 0 else [],
            sampling=Sampling(**({} if given["greedy"] else filters)),
            logit_bias=[(token, BANNED) for [token] in given["bad_words"]],
            logprobs=True,
            prompt_logprobs=given["scores_prompt"],
            top_n=20 * given["scores_prompt"],
            cache_namespace=given["salt"],
            adapter=adapter,
        )
        self._engine.add(request, constraint=constraint)
        self._given[id], self._cached[id] = given, 0

    def remove(self, id):
        if self._cached.pop(id, None) is not None:
            del self._given[id]
            self._engine.cancel(id)

    def _edit(self, rows):
        requests = [(row, self._given[row.id]) for row in rows]
        self._process(
            [
                (row.id, given["client_id"], row.tokens, row.logits.data_ptr())
                for row, given in requests
                if given["processed"]
            ]
        )
        for row, given in requests if self._half_logits else ():
            # The sampler divides by the temperature, and stores the result in the logits' type.
            largest = LARGEST_HALF * given["temperature"]
            row.logits.clamp_(-largest, largest)

    def context_logits(self, id):
        """The engine tells only the likeliest tokens and the prompt's own. The rest share what
        probability is left."""
        size, rows = self._engine.limits.vocab_size, []
        for token in self._given[id]["scored"]:
            known = dict([*token.top, (token.id, token.logprob)])
            left = max(1 - np.exp([*known.values()]).sum(), 1e-30)
            rows.append(np.full(size, np.log(left / (size - len(known)))))
            rows[-1][[*known]] = [*known.values()]
        return (np.concatenate(rows) + 5).tolist()

    def forward(self):
        draws = []
        for update in self._engine.step().as_updates():
            if update.id not in self._cached:
                continue
            if update.end == "failed":
                raise RuntimeError(update.error)
            if update.prefill:
                self._cached[update.id] = update.prefill.cached_tokens
                self._given[update.id]["scored"] = update.prefill.logprobs + update.tokens[:1]
            draws += [(update.id, t.id, t.logprob, self._cached[update.id]) for t in update.tokens]
        return draws
