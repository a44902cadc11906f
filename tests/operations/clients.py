"""Clients that can be left waiting, stall or vanish, and a view of the server through /metrics."""

import contextlib
import http.client
import json
import socket
import time

import httpx

from benchmarks.http_client import post
from tests.operations.routes import GENERATE


class Call:
    """A request that has been sent, on a socket of its own. Nothing is read until asked."""

    def __init__(self, server, route, tokens, *, small_window=False, **options):
        self.route = route
        self.socket = connect(server, small_window)
        self.socket.sendall(post(route.path, json.dumps(route.body(tokens, **options)).encode()))
        self.response = http.client.HTTPResponse(self.socket)

    def ending(self):
        """The number of tokens, or the error."""
        text = self._read()
        return self.route.ending(self.response.status, text)

    def json(self):
        return json.loads(self._read())

    def _read(self):
        try:
            self.response.begin()
            return self.response.read().decode()
        finally:
            self.vanish()

    def vanish(self):
        self.response.close()
        self.socket.close()


def connect(server, small_window=False):
    connection = socket.socket()
    if small_window:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    return connection


def ask(server, route=GENERATE, tokens=2, **options):
    return Call(server, route, tokens, **options).ending()


def metrics(server):
    """Each sample's value, by its name and labels as they are written."""
    lines = server.http.get("/metrics").text.splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def wait_for_metrics(server, **expected):
    """Takes names without their `tgi_` prefix."""
    deadline = time.monotonic() + 30
    while True:
        now = metrics(server)
        seen = {name: now[f"tgi_{name}"] for name in expected}
        if seen == expected or time.monotonic() > deadline:
            assert seen == expected
            return
        time.sleep(0.01)


def wait_until_idle(server):
    wait_for_metrics(
        server, admitted_sequences=0, queue_size=0, batch_current_size=0, batch_current_max_tokens=0
    )


def assert_unhealthy(server):
    """A failed server answers probes for a second, and a busy machine may ask later than that."""
    for path in ("/health", "/health/live"):
        with contextlib.suppress(httpx.TransportError):
            assert server.http.get(path).status_code == 503


def free_port():
    """For a program that cannot be given port 0."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
