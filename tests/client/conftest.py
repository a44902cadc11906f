import asyncio
import inspect

import pytest

from tgi_trtllm_client import AsyncClient, Client


class Awaited:
    """Drives an `AsyncClient` from plain code, so that each test covers both clients."""

    def __init__(self, *args, **options):
        self._client = AsyncClient(*args, **options)
        self._loop = asyncio.new_event_loop()

    def __getattr__(self, name):
        def call(*args, **options):
            result = getattr(self._client, name)(*args, **options)
            if inspect.iscoroutine(result):
                result = self._loop.run_until_complete(result)
            return self._iterate(result) if inspect.isasyncgen(result) else result

        return call

    def _iterate(self, events):
        try:
            while event := self._loop.run_until_complete(anext(events, None)):
                yield event
        finally:
            self._loop.run_until_complete(events.aclose())

    def close(self):
        self.aclose()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def connect(request):
    clients = []

    def connect(url, **options):
        clients.append(request.param(url, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
