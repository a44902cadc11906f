"""The SDK against answers that a healthy server does not give."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tgi_trtllm_client import _wire, errors

TOKEN = {"id": 1, "text": "a\u2028b", "logprob": -1.0, "special": False}
EVENT = f"data: {json.dumps({'token': TOKEN, 'new_field': 1}, ensure_ascii=False)}\r\n\r\n"
LAST = f": keep-alive\n\ndata:{json.dumps({'token': TOKEN, 'generated_text': 'x'})}\n\n"
CHUNK = 'data: {"id": "1", "object": "", "created": 0, "model": "", "choices": []}\n\n'


def reply(status, body, *headers):
    return "\r\n".join([f"HTTP/1.1 {status} -", "connection: close", *headers, "", body])


class Replay(BaseHTTPRequestHandler):
    """Answers with the server's next reply; None is silence."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if (text := self.server.replies.pop(0)) is None:
            self.rfile.read(1)
        else:
            self.wfile.write(text.encode())


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    """Records each wait in place of waiting."""
    seen = []
    for module in ("_blocking", "_asyncio"):

        def record(*args):
            seen.append(_wire.retry_delay(*args))
            return None if seen[-1] is None else 0

        monkeypatch.setattr(f"tgi_trtllm_client.{module}.retry_delay", record)
    return seen


def test_it_backs_off_on_429_and_503(connect, stub, delays):
    refusals = [reply(503, ""), reply(429, ""), reply(429, "", "retry-after: 7")]
    stub.replies = [*refusals, reply(200, EVENT + LAST)]
    events = connect(stub.url, max_retries=3).generate_stream("a")
    assert [event.token.text for event in events] == [TOKEN["text"]] * 2
    for delay, least in zip(delays, [0.5, 1, 7], strict=True):
        assert least <= delay <= least * 1.5


@pytest.mark.parametrize(
    ("replies", "error"),
    [
        ([reply(503, "<html>down</html>")] * 3, errors.UnavailableError),
        ([reply(424, '{"error": "down", "error_type": "generation"}')], errors.GenerationError),
        ([reply(500, '{"error": {"message": "down"}}')], errors.UnknownError),
        ([reply(200, "<html>down</html>")], errors.UnknownError),
    ],
)
def test_it_gives_up(connect, stub, delays, replies, error):
    stub.replies = list(replies)
    with pytest.raises(error, match="down"):
        connect(stub.url).generate("a")
    assert stub.replies == []


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (reply(200, EVENT), errors.IncompleteGenerationError),
        (reply(200, EVENT + LAST[:-9]), errors.IncompleteGenerationError),
        (reply(200, EVENT, "content-length: 999"), errors.IncompleteGenerationError),
        (
            reply(200, EVENT + 'data: {"error": "x", "error_type": "generation"}\n\n'),
            errors.GenerationError,
        ),
    ],
)
def test_a_stream_cut_short_raises_after_what_came(connect, stub, text, error):
    stub.replies = [text]
    events = connect(stub.url).generate_stream("a")
    assert next(events).token.id == 1
    with pytest.raises(error):
        next(events)


def test_a_chat_stream_needs_its_end_marker(connect, stub):
    stub.replies = [reply(200, f"{CHUNK}data: [DONE]\n\n"), reply(200, CHUNK)]
    client = connect(stub.url)
    assert len(list(client.chat([], stream=True))) == 1
    with pytest.raises(errors.IncompleteGenerationError):
        list(client.chat([], stream=True))


def test_silence_and_a_dropped_connection(connect, stub):
    stub.replies = [None, ""]
    with pytest.raises(TimeoutError) as raised:
        connect(stub.url, timeout=0.3).generate("a")
    assert isinstance(raised.value, errors.RequestTimeoutError)
    with pytest.raises(errors.ConnectionFailedError, match=stub.url):
        connect(stub.url).generate("a")
