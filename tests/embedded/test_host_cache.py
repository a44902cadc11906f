"""A prefix that has left the device comes back from host memory, and gives the same answer."""

from dataclasses import replace

import pytest

from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tests.embedded.checkpoints import VARIANTS, save_random
from tests.embedded.drafts import save_draft
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    assert_greedy,
    crowd,
    load,
    random_prompt,
)
from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._errors import UserError

SMALL = {"max_batch_total_tokens": 192, "max_batch_size": 2, "host_cache_gib": 0.01}
KINDS = [one for one in ("llama", "ministral", "deepseek-v3", "qwen3.5") if one in VARIANTS]
"""Full attention, windows, a latent cache, and recurrent states."""
PROMPT = random_prompt(110)


def evict(engine):
    """Enough to replace every page, and every recurrent state."""
    answer_all(engine, [Request(id, random_prompt(60, 50 + id), 1) for id in range(20)])


def check_restoring(engine, model, tolerance=2e-4):
    first = answer(engine, PROMPT, 30)
    evict(engine)
    assert engine.stats.host_tokens_restored == 0
    turn = Request(1, [*PROMPT, *first.ids, 5, 6], 12)
    (second,) = answer_all(engine, [turn])
    # A recurrent state was kept near the prompt's end, and pages up to the answer's.
    assert second.prefill.cached_tokens == (96 if engine.worker.capacity.states else 128)
    assert 0 < engine.stats.host_tokens_restored <= second.prefill.cached_tokens
    assert_greedy(model, turn, second, tolerance)


@pytest.mark.parametrize("variant", [*KINDS, *{"gemma4-e"} & VARIANTS.keys()])
def test_every_kind_of_cache_is_restored(tmp_path, variant):
    model = save_random(tmp_path, variant)
    check_restoring(load(tmp_path, LIKE_A_GPU, **SMALL), model)


@pytest.mark.parametrize("variant", KINDS[1::2])
def test_each_rank_restores_its_share(three_ranks, tmp_path, variant):
    model = save_random(tmp_path, variant)
    with three_ranks(tmp_path, LIKE_A_GPU, **SMALL) as engine:
        check_restoring(engine, model)


def test_a_drafts_cache_is_restored_whole(tiny, tmp_path):
    """Its updates lag behind the model's while it is not speculating."""
    draft = save_draft(tmp_path / "draft", tiny.reference.config, aux_layers=[0, 1, 2]).folder
    settings, entries = LIKE_A_GPU | {"draft_schedule": (False,)}, []
    for evicts in (False, True):
        engine = load(tiny.folder, settings, speculate=3, draft_model=draft, **SMALL)
        first = answer(engine, PROMPT, 30)
        if evicts:
            evict(engine)
        engine.add(Request(1, [*PROMPT, *first.ids], 5))
        engine.step(), engine.step()
        assert engine.stats.host_tokens_restored == 128 * evicts
        (sequence,), cache = engine._scheduler.running.values(), engine.worker._state.cache
        pages = sequence.allocation.tables[0].pages[:8]
        entries.append(cache.layers[-1][0].unflatten(2, (-1, 16))[:, :, pages])
    assert entries[1].allclose(entries[0], atol=1e-4)


@pytest.mark.parametrize("variant", KINDS[1::2])
def test_a_crowd_under_pressure_and_a_host_tier_that_overflows(tmp_path, variant):
    model = save_random(tmp_path, variant)
    options = SMALL | {
        "max_batch_size": 4,
        "max_batch_prefill_tokens": 40,
        "host_cache_gib": 0.00025,
    }
    engine = load(tmp_path, LIKE_A_GPU, **options)
    asked = [replace(one, max_new_tokens=9) for one in crowd(8, longest=140)]
    asked += [replace(one, id=20 + one.id) for one in reversed(asked)]
    for request, answered in zip(asked, answer_all(engine, asked), strict=True):
        assert_greedy(model, request, answered)
    stats = engine.stats
    assert stats.host_tokens_restored > 0 and stats.host_tokens_used == stats.host_tokens_total


def test_it_keeps_namespaces_and_adapters_apart(tiny, tmp_path):
    adapted = merged(tiny.reference, save_adapter(tmp_path, linear_shapes(tiny.reference)))
    engine = load(tiny.folder, enable_lora=True, **SMALL)
    engine.load_adapter(Adapter(1, "one", str(tmp_path)))
    for cached in (0, 96):
        for fields in ({}, {"cache_namespace": 7}, {"adapter": 1}):
            evict(engine)
            (answered,) = answer_all(engine, [request := Request(1, PROMPT, 2, **fields)])
            assert answered.prefill.cached_tokens == cached
            assert_greedy(adapted if request.adapter else tiny.reference, request, answered)


def test_requests_that_come_together_restore_their_prefix_once(tiny):
    engine = load(tiny.folder, **SMALL)
    answer(engine, PROMPT, 1)
    evict(engine)
    answers = answer_all(engine, [Request(id, PROMPT, 2) for id in (1, 2)])
    assert [one.prefill.cached_tokens for one in answers] == [96, 96]
    assert engine.stats.host_tokens_restored == 96


@pytest.mark.parametrize("variant", KINDS[1::2])
def test_a_request_that_is_cancelled_during_its_restore_leaves_the_prefix_whole(tmp_path, variant):
    model = save_random(tmp_path, variant)
    engine = load(tmp_path, LIKE_A_GPU, **SMALL)
    answer(engine, PROMPT, 1)
    evict(engine)
    engine.add(Request(1, PROMPT, 2))
    engine.step()
    assert engine._scheduler.running[1].allocation.restoring
    engine.cancel(1)
    (answered,) = answer_all(engine, [request := Request(2, PROMPT, 4)])
    assert answered.prefill.cached_tokens == 96
    assert_greedy(model, request, answered)


@pytest.mark.parametrize(("gib", "reason"), [(1e6, "memory available"), (1e-6, "holds no prefix")])
def test_a_size_that_cannot_work_is_refused(tiny, gib, reason):
    with pytest.raises(UserError, match=f"--host-cache-gib .*{reason}"):
        load(tiny.folder, host_cache_gib=gib)
