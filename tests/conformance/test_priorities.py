"""A lower priority starts first, and arrival breaks ties."""

from contextlib import contextmanager

import pytest

from tests.conformance.setups import Crowded, with_setups

pytestmark = with_setups(Crowded)


@pytest.fixture(autouse=True)
def idle_afterwards(backend):
    yield
    backend.idle()


@contextmanager
def crowd(backend, size, tokens, priority):
    """Has begun on entry, and leaves on exit."""
    options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "priority": priority}
    before = backend.metrics()["generated_tokens_total"]
    with backend.open_request("/v1/completions", prompt=["Hi"] * size, **options):
        backend.metrics_when(lambda now: now["generated_tokens_total"] > before)
        yield


def has_priorities(backend):
    return backend.honours("priority", "/v1/completions", "priority", prompt="Hi", priority=1)


@pytest.mark.parametrize(("urgent", "others"), [(-1, 0), (0, 5), (5, 2**40), (-(2**63), -3)])
def test_an_urgent_request_passes_the_queue_or_is_refused(backend, urgent, others):
    if has_priorities(backend):
        with crowd(backend, Crowded.REQUESTS - 1, 20, others):
            backend.complete("Hi", 1, priority=urgent)
            assert backend.metrics()["queue_size"] > Crowded.BATCH


@pytest.mark.parametrize(("late", "others"), [(0, 0), (-3, -3), (1, 0)])
def test_any_other_request_waits_its_turn(backend, late, others):
    if not (late or others) or has_priorities(backend):
        with crowd(backend, 3 * Crowded.BATCH, 10, others):
            backend.complete("Hi", 2, priority=late)
            assert backend.metrics()["queue_size"] == 0
