"""Batches, cancellation, idleness and failure."""

import time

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
    reads = len(backend.calls("get_stats_async"))
    time.sleep(0.1)
    assert len(backend.calls("get_stats_async")) <= reads + 2


def test_one_failed_step_fails_its_requests_and_no_others(start):
    backend = start()
    for _ in range(4):
        probes = len(backend.calls("generate_async")) + 2
        backend.set_fault("fail-once")
        answer = backend.generate([1, 2, 3])
        assert (answer.end, answer.error) == ("failed", "CUDA error: an illegal memory access")
        backend.wait(lambda probes=probes: len(backend.calls("generate_async")) == probes)
        assert backend.generate([1, 2, 3]).end == "length"
    assert backend.fatal is None


def test_requests_that_the_library_refuses_do_not_end_the_server(start):
    backend = start(max_total_tokens=32)
    for _ in range(5):
        assert "default_max_tokens" in backend.generate([1] * 40).error
    assert backend.generate([1]).end == "length"
    assert backend.fatal is None


def test_a_library_that_keeps_failing_or_has_died_is_fatal(start):
    for fault in ("fail", "crash"):
        backend = start()
        backend.set_fault(fault)
        backend.submit(SHORT)
        backend.wait(lambda backend=backend: backend.error)
        assert "illegal memory access" in backend.fatal
        assert len(backend.calls("shutdown")) == 1


def test_shutdown_aborts_what_runs_and_stops_the_library(start):
    backend = start()
    backend.set_fault("hang")
    backend.submit(LONG)
    backend.wait(lambda: len(backend.calls("generate_async")) == 2)
    backend.close()
    assert (backend.error, backend.fatal, len(backend.calls("shutdown"))) == (None, None, 1)
