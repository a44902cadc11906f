"""Trains an EAGLE-3 draft on the CPU, with the model, loader and loss of `speculators` 0.9.0.

That package's own trainer needs a GPU, so the loop is here. Run this where it is installed.
"""

import argparse
import random
import time
from pathlib import Path

import torch
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import ArrowDataset, CollateFn
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution
from transformers import AutoConfig

BATCH_TOKENS = 512
DRAFT_TOKENS = 3


def new_draft(target, captured, vocabulary, mlp_width):
    config = AutoConfig.from_pretrained(target, num_hidden_layers=1, intermediate_size=mlp_width)
    config.tie_word_embeddings, config.initializer_range = False, 0.02
    # The next token reaches the layer only through its values, so they get the full width.
    config.num_key_value_heads = config.num_attention_heads
    counts = torch.load(captured / "token_freq.pt", weights_only=True)
    d2t, t2d = build_vocab_mappings_from_distribution(counts, vocabulary, config.vocab_size)
    draft = Eagle3DraftModel.from_training_args(
        config,
        t2d=t2d,
        d2t=d2t,
        verifier_name_or_path=target,
        draft_vocab_size=vocabulary,
        draft_attn_impl="sdpa",
        ttt_steps=DRAFT_TOKENS,
        # The three states differ in size by orders of magnitude.
        fc_norm=True,
        norm_before_residual=True,
        norm_output=True,
    ).float()
    with torch.no_grad():
        # Like queries and keys make each position start by attending to itself.
        attention = draft.layers[0].self_attn
        attention.q_proj.weight.copy_(2 * attention.k_proj.weight)
        draft.norm.weight.copy_(draft.verifier_norm.weight)
    return draft


def batches(lengths, rng):
    """Whole samples, shuffled, until a batch is full."""
    batch = []
    for index in rng.sample(range(len(lengths)), len(lengths)):
        batch.append(index)
        if sum(lengths[member] for member in batch) >= BATCH_TOKENS:
            yield batch
            batch = []


def train(target, captured, output, epochs, vocabulary, mlp_width):
    torch.manual_seed(0)
    rng = random.Random(0)
    draft = new_draft(target, captured, vocabulary, mlp_width).train()
    data = ArrowDataset(BATCH_TOKENS, str(captured), on_missing="raise")
    lengths = data.approx_lengths
    plan = [(epoch, batch) for epoch in range(epochs) for batch in batches(lengths, rng)]
    trained = [parameter for parameter in draft.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.dim() == 2]
    gains = [parameter for parameter in trained if parameter.dim() != 2]
    optimizers = [
        torch.optim.AdamW(matrices, lr=1.5e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        torch.optim.AdamW(gains, lr=5e-3, weight_decay=0.0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / len(plan)))
        )
        for optimizer in optimizers
    ]
    loss_config = resolve_loss_config("kl_div", "eager")
    for step, (epoch, batch) in enumerate(plan):
        tokens = sum(lengths[index] - 1 for index in batch)
        collate = CollateFn(tokens, draft.hidden_size, dtype=torch.float32, preprocess=shift_batch)
        inputs = collate([data[index] for index in batch])
        if inputs.pop("error_records"):
            raise SystemExit(f"speculators' loader refused one of the rows {batch}")
        # Later draft tokens triple a step's cost, so only the last epoch trains them.
        depth = DRAFT_TOKENS if epoch == epochs - 1 else 1
        _, loss, metrics = draft(
            **inputs, ttt_steps=depth, ttt_step_loss_decay=0.6, loss_config=loss_config
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 20 == 0:
            right = float(metrics["full_acc_0_sum"] / metrics["full_acc_0_total"])
            print(
                f"step {step}/{len(plan)}: loss {loss.item():.2f}, first draft right {right:.0%}, "
                f"{time.process_time():.0f} CPU seconds",
                flush=True,
            )
    draft.save_pretrained(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="the model's folder or Hub id")
    parser.add_argument("captured", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--vocabulary", type=int, default=3072)
    parser.add_argument("--mlp-width", type=int, default=1536)
    torch.compiler.set_stance("force_eager")
    train(**vars(parser.parse_args()))
