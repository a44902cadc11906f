"""A short run of `benchmarks/soak.py`."""

from benchmarks.soak import MOST_GROWTH, Soak


def test_no_request_is_lost_and_memory_levels_off(start_server):
    flags = ["--backend", "synthetic", "--synthetic-step-seconds", 0.005]
    server = start_server(*flags, env={"LOG_LEVEL": "info,request=error"})
    soak = Soak(server, streams=200, requests=5000, longest_visit=0.05)
    soak.run()
    assert soak.faults == []
    assert soak.outcomes.keys() == {"answered", "vanished", "refused"}
    assert soak.growth < MOST_GROWTH
