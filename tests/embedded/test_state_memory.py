"""How a GPU's memory is shared between recurrent states and pages, for Qwen3.5-27B's shape."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE, CacheLayout, Paged, Recurrent
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.parallel import ONE_RANK
from tgi_trtllm._embedded.worker import memory
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions

LAYOUT = CacheLayout.of([Paged((2, 4, 256))] * 16, [Recurrent((48, 128, 128), 10_336, 3)] * 48)
TOKEN_BYTES = 64 * 2**10
STATE_BYTES = 48 * (48 * 128 * 128 * 4 + 4 * 10_336 * 2)
CONTEXT = 262_144
ON_48_GB, ON_80_GB = 11 * 2**30, 44 * 2**30
"""What its FP8 weights, its tower and a step leave."""


@pytest.fixture
def size(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_profile", lambda *_: 0)
    monkeypatch.setattr(memory, "_step_bytes", lambda *_: 0)

    def size(spare, **flags):
        """Sequences at once, and the cache's tokens."""
        monkeypatch.setattr(memory, "spare_bytes", lambda _: spare)
        config = resolve(BackendOptions(device="cpu", dtype="bfloat16", **flags), {})
        config = replace(config, device=torch.device("cuda"), slots=config.max_batch_size or 256)
        model = SimpleNamespace(max_positions=CONTEXT)
        sized = memory.size_cache(tmp_path, model, LAYOUT, (), config, ONE_RANK, None)
        tokens = sized.pages * PAGE_SIZE // len(LAYOUT.windows)
        # The last page may be rounded up.
        assert (sized.states + 1) * STATE_BYTES + (tokens - PAGE_SIZE) * TOKEN_BYTES <= spare
        slots = min(config.slots, sized.states - 1)
        return SimpleNamespace(slots=slots, tokens=tokens, **sized._asdict())

    return size


def test_without_flags_each_gets_half(size):
    sized = size(ON_80_GB)
    assert sized.states * STATE_BYTES == pytest.approx(ON_80_GB / 2, rel=0.02)
    assert sized.tokens * TOKEN_BYTES == pytest.approx(ON_80_GB / 2, rel=0.02)
    assert sized.max_length == CONTEXT


def test_states_give_way_to_a_context_that_is_asked_for(size):
    assert size(ON_48_GB).max_length < 131_072
    sized = size(ON_48_GB, max_total_tokens=131_072)
    assert sized.max_length == 131_072 and sized.slots >= 16
    with pytest.raises(UserError, match=r"KV cache holds 17\d{4} tokens"):
        size(ON_48_GB, max_total_tokens=CONTEXT)


@pytest.mark.parametrize(
    "flags",
    [{"max_batch_size": 192}, {"max_batch_total_tokens": 100_000}, {"max_total_tokens": 1024}],
    ids=lambda flags: next(iter(flags)),
)
def test_pages_give_way_to_more_sequences(size, flags, caplog):
    assert size(ON_80_GB).slots < 160
    sized = size(ON_80_GB, **flags)
    assert sized.slots >= 192 and sized.tokens >= 100_000
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_a_batch_that_does_not_fit_keeps_room_for_its_tokens_and_is_warned_of(size, caplog):
    sized = size(ON_48_GB, max_batch_size=256)
    assert sized.tokens >= 1024 * sized.slots > 1024 * size(ON_48_GB).slots
    assert f"is 256, but there are recurrent states for only {sized.slots} seq" in caplog.text


def test_a_small_batch_leaves_most_to_pages_and_keeps_snapshots_for_them(size):
    small, large = (size(spare, max_batch_size=8) for spare in (ON_48_GB, ON_80_GB))
    assert small.slots == large.slots == 8
    assert small.max_length > 131_072
    assert large.states > 40 and large.tokens > 2 * CONTEXT
