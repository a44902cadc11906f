"""The host tier with its copies on a stream of their own."""

from dataclasses import replace

import pytest

from tests.embedded.checkpoints import save_random
from tests.embedded.driving import answer_all, assert_greedy, load
from tests.embedded.test_host_cache import KINDS, SMALL, check_restoring
from tests.gpu.test_engine_on_gpu import CRAMPED, requests
from tests.gpu.test_families_on_gpu import SETTINGS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("variant", KINDS)
def test_every_kind_of_cache_is_restored(tmp_path, variant):
    model = save_random(tmp_path, variant, **SETTINGS).cuda()
    check_restoring(load(tmp_path, device="cuda", dtype="float32", **SMALL), model, tolerance=2e-3)


@pytest.mark.parametrize("variant", KINDS)
def test_a_crowd_that_comes_twice_through_preemption(tmp_path, variant):
    model = save_random(tmp_path, variant, **SETTINGS).cuda()
    engine = load(tmp_path, dtype="float32", speculate=3, host_cache_gib=0.05, **CRAMPED)
    asked = requests()
    asked += [replace(one, id=1000 + one.id) for one in asked]
    for request, answered in zip(asked, answer_all(engine, asked), strict=True):
        assert_greedy(model, request, answered, tolerance=2e-3)
    assert engine.stats.host_tokens_restored > 0
