"""The benchmark's reader of streams, with the bytes cut anywhere."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tgi_trtllm._bench.answer import RequestFailed, TimedAnswer

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
CHAT = [
    {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
    {"choices": [{"delta": {"reasoning_content": "鲸"}}]},
    {"choices": [{"delta": {"content": ""}}]},
    {"choices": [{"delta": {"content": "0\r\n\r\n"}}]},
    {"choices": [{"delta": {}, "finish_reason": "length"}]},
    {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}},
]
cuts = st.lists(st.integers(1, 700), max_size=30)


def events(newline):
    lines = [": ping 00:00", *(f"data: {json.dumps(e, ensure_ascii=False)}" for e in CHAT)]
    return [f"{line}{newline}{newline}".encode() for line in [*lines, "data: [DONE]"]]


def cut(data, places):
    edges = sorted({0, len(data), *(place for place in places if place < len(data))})
    return [data[start:end] for start, end in pairwise(edges)]


def chunked(parts):
    return [b"%x\r\n%b\r\n" % (len(part), part) for part in parts] + [b"0\r\n\r\n"]


@settings(deadline=None, derandomize=True)
@given(st.sampled_from(["\n", "\r\n"]), cuts, cuts)
def test_chunks_and_segments_may_end_anywhere(newline, chunk_ends, segment_ends):
    response = HEAD + b"".join(chunked(cut(b"".join(events(newline)), chunk_ends)))
    answer = TimedAnswer(sent=0)
    for segment in cut(response, segment_ends):
        assert not answer.response.complete
        answer.feed(segment, now=1)
    assert answer.response.complete
    answer.check(input_tokens=5, output_tokens=3)
    assert len(answer.arrivals) == 3


def test_only_events_with_tokens_are_timed():
    answer = TimedAnswer(sent=0)
    for now, segment in enumerate([HEAD, *chunked(events("\n"))]):
        answer.feed(segment, now)
    assert list(answer.arrivals) == [3, 4, 5]


def test_another_protocol_is_refused():
    with pytest.raises(RequestFailed, match="not HTTP"):
        TimedAnswer(sent=0).feed(b"SSH-2.0\r\n", now=1)
