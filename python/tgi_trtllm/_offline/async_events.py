"""Brings the router's events to asyncio, with no thread of its own."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence

from tgi_trtllm import _native
from tgi_trtllm._offline.loaded_model import LoadedModel
from tgi_trtllm._offline.runner import require_alive
from tgi_trtllm._offline.tasks import Event, Task

_Queue = asyncio.Queue[tuple[int, Event]]
_keys = itertools.count()


class _Switchboard:
    """One inbox for all the calls on an event loop, so that they share one file descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.inbox = _native.Inbox()
        self.queues: dict[int, _Queue] = {}
        loop.add_reader(self.inbox.fileno(), self._deliver)

    def _deliver(self) -> None:
        for key, event in self.inbox.take(0, 0):
            if queue := self.queues.get(key):
                queue.put_nowait((key, event))


_switchboards: dict[asyncio.AbstractEventLoop, _Switchboard] = {}


async def events_of(
    model: LoadedModel, tasks: Sequence[Task | Event]
) -> AsyncGenerator[tuple[int, Event], None]:
    """Each event with the position of its task. Closing the generator cancels the rest.

    A task that is a dict is its own event.
    """
    positions, sent = {}, []
    for position, task in enumerate(tasks):
        if isinstance(task, dict):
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
            key, event = await queue.get()
            require_alive(event)
            unfinished -= event["kind"] != "piece"
            yield positions[key], event
    finally:
        board.inbox.cancel(list(positions))
        for key in positions:
            del board.queues[key]
        if not board.queues:
            loop.remove_reader(board.inbox.fileno())
            del _switchboards[loop]
