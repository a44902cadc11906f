"""A stream that a test can hold open while something happens to the server."""

import json
from contextlib import contextmanager


@contextmanager
def open_stream(server, tokens):
    """Yields the events after the first."""
    body = {"inputs": "tick tock", "parameters": {"max_new_tokens": tokens, "details": True}}
    with server.http.stream("POST", "/generate_stream", json=body) as response:
        events = (
            json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:")
        )
        assert "token" in next(events)
        yield events


def generate(server, text="tick tock", **parameters):
    parameters = {"max_new_tokens": 4, "details": True, **parameters}
    return server.http.post("/generate", json={"inputs": text, "parameters": parameters})
