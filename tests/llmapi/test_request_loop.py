"""Batches, cancellation, idleness and failure."""

import time

import pytest

from tgi_trtllm._contract import Grammar

LONG = {"prompt": [1, 2, 3], "max_new_tokens": 1000}
SHORT = {"prompt": [1, 2, 3], "max_new_tokens": 4}


def test_one_step_is_one_batch(start):
    backend = start()
    backend.set_fault("hang")
    answers = backend.submit(*[SHORT] * 6)
    backend.wait(lambda: len(backend.calls("generate_async")) == 7)
    assert (backend.stats["waiting"], backend.stats["running"]) == (6, 0)
    backend.set_fault(None)
    for answer in answers:
        assert len(backend.finished(answer).ids) == 4
    assert all(len(batch) % 6 == 0 for batch in backend.batches)


def test_cancelling_aborts_running_and_queued_requests(start):
    backend = start()
    [running] = backend.submit(LONG)
    backend.wait(lambda: running.updates)
    backend.set_fault("hang")
    backend.submit(LONG)
    backend.wait(lambda: len(backend.calls("generate_async")) == 3)
    backend.cancel(1)
    backend.cancel(2)
    backend.cancel(99)
    backend.wait(lambda: len(backend.calls("abort")) == 2)
    assert (backend.stats["waiting"], backend.stats["running"]) == (0, 0)
    backend.set_fault(None)
    assert backend.generate([4]).end == "length"


def test_statistics_are_read_while_busy_and_never_when_idle(start, monkeypatch):
    monkeypatch.setattr("tgi_trtllm._backends.llmapi.request_loop._STATISTICS_SECONDS", 0.002)
    backend = start(max_batch_total_tokens=2048)
    assert (backend.stats["kv_tokens_total"], backend.stats["kv_tokens_used"]) == (2048, 0)
    backend.generate([1, 2, 3], 20)
    backend.wait(lambda: backend.stats["decode_steps"] >= 19)
    assert (backend.stats["prefill_steps"], backend.stats["kv_tokens_used"]) == (2, 0)
    reads = len(backend.calls("get_stats"))
    time.sleep(0.1)
    assert len(backend.calls("get_stats")) <= reads + 2


def test_tokens_flow_while_the_library_is_slow_with_its_statistics(start, monkeypatch):
    monkeypatch.setattr("tgi_trtllm._backends.llmapi.request_loop._STATISTICS_SECONDS", 0.002)
    backend = start()
    backend.set_fault("stats")
    try:
        backend.submit(SHORT)
        backend.wait(lambda: backend.calls("get_stats waits"))
        assert backend.generate(**SHORT).end == "length"
    finally:
        backend.set_fault(None)


def test_a_failed_step_ends_the_librarys_loop_and_so_the_backend(start, monkeypatch):
    monkeypatch.setattr("tgi_trtllm._backends.llmapi.request_loop._SILENCE_SECONDS", 0.01)
    backend = start()
    backend.set_fault("fail")
    answer = backend.generate([1, 2, 3])
    assert (answer.end, answer.error) == ("failed", "CUDA error: an illegal memory access")
    backend.wait(lambda: backend.error)
    assert "stopped answering after: CUDA error" in backend.fatal


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        (None, {}),
        ("{enable_chunked_prefill: false, max_num_tokens: 40}", {}),
        (None, {"grammar": Grammar("regex", "[a-z]{200}")}),
    ],
    ids=["plain", "unchunked", "grammar"],
)
def test_requests_with_no_limit_run_side_by_side(start, monkeypatch, file, fields):
    monkeypatch.setattr("tgi_trtllm._backends.llmapi.generation.SEGMENT_TOKENS", 16)
    backend = start("1.2.1", file=file, max_total_tokens=128, max_batch_total_tokens=192)
    backend.set_fault("hang")
    answers = backend.submit(*[{"prompt": [1, 2, 3], "max_new_tokens": 125, **fields}] * 3)
    backend.wait(lambda: len(backend.calls("generate_async")) == 4)
    backend.set_fault(None)
    backend.wait(lambda: all(answer.updates for answer in answers))
    assert any({1, 2, 3} <= set(batch) for batch in backend.batches)
    assert [len(backend.finished(answer).ids) for answer in answers] == [125] * 3


def test_requests_that_the_library_refuses_do_not_end_the_server(start):
    backend = start(max_total_tokens=32)
    for _ in range(5):
        assert "default_max_tokens" in backend.generate([1] * 40).error
    assert backend.generate([1]).end == "length"
    assert backend.fatal is None


def test_a_library_that_has_died_is_fatal(start):
    backend = start()
    backend.set_fault("crash")
    backend.submit(SHORT)
    backend.wait(lambda: backend.error)
    assert "illegal memory access" in backend.fatal
    assert len(backend.calls("shutdown")) == 1


def test_shutdown_aborts_what_runs_and_stops_the_library(start):
    backend = start()
    backend.set_fault("hang")
    backend.submit(LONG)
    backend.wait(lambda: len(backend.calls("generate_async")) == 2)
    backend.close()
    assert (backend.error, backend.fatal, len(backend.calls("shutdown"))) == (None, None, 1)
