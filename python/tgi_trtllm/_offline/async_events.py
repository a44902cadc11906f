"""Brings the router's events to asyncio, with no thread of its own."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tgi_trtllm import _native
from tgi_trtllm._offline.events import Event, Refused, read_event
from tgi_trtllm._offline.loaded_model import LoadedModel
from tgi_trtllm._offline.results import Chunk
from tgi_trtllm._offline.tasks import Task

_Queue = asyncio.Queue[tuple[int, dict[str, Any]]]
_keys = itertools.count()


class _Switchboard:
    """One inbox for all the calls on an event loop, so that they share one file descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.inbox = _native.Inbox()
        self.queues: dict[int, _Queue] = {}
        loop.add_reader(self.inbox.fileno(), self._deliver)

    def _deliver(self) -> None:
        for key, fields in self.inbox.take(0, 0):
            if queue := self.queues.get(key):
                queue.put_nowait((key, fields))


_switchboards: dict[asyncio.AbstractEventLoop, _Switchboard] = {}


async def events_of(
    model: LoadedModel, tasks: Sequence[Task | Refused]
) -> AsyncGenerator[tuple[int, Event], None]:
    """Each event with the position of its task. Closing the generator cancels the rest.

    A `Refused` in place of a task is passed on as its event.
    """
    positions, sent = {}, []
    for position, task in enumerate(tasks):
        if isinstance(task, Refused):
            yield position, task
        else:
            positions[key := next(_keys)] = position
            sent.append((key, task))
    if not sent:
        return
    loop = asyncio.get_running_loop()
    if loop not in _switchboards:
        _switchboards[loop] = _Switchboard(loop)
    board = _switchboards[loop]
    queue: _Queue = asyncio.Queue()
    board.queues.update(dict.fromkeys(positions, queue))
    try:
        model.submit(board.inbox, sent)
        unfinished = len(sent)
        while unfinished:
            key, fields = await queue.get()
            event = read_event(fields, positions[key])
            unfinished -= not isinstance(event, Chunk)
            yield positions[key], event
    finally:
        board.inbox.cancel(list(positions))
        for key in positions:
            del board.queues[key]
        if not board.queues:
            loop.remove_reader(board.inbox.fileno())
            del _switchboards[loop]
