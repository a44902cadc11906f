"""A backend fails its requests just before it dies, and those rows should not count as failed."""

import time
from collections import deque

from tgi_trtllm._offline.events import Event, Failed, Response
from tgi_trtllm._offline.runner import LocalRunner
from tgi_trtllm._offline.tasks import Task
from tgi_trtllm._options import RuntimeOptions

PAUSE_SECONDS = 2
"""Long enough for a backend's death to show."""


def is_backend_failure(event: Event) -> bool:
    return isinstance(event, Failed) or (isinstance(event, Response) and event.status == 500)


class RetryingRunner(LocalRunner):
    """Tries once more what the backend failed, after a pause."""

    def __init__(self, options: RuntimeOptions) -> None:
        super().__init__(options)
        self._first_tries: dict[int, Task] = {}
        self._paused: deque[tuple[float, int, Task]] = deque()

    def submit(self, tasks: list[tuple[int, Task]]) -> None:
        self._first_tries.update(tasks)
        super().submit(tasks)

    def collect(self) -> list[tuple[int, Event]]:
        while self._paused and self._paused[0][0] < time.monotonic():
            super().submit([self._paused.popleft()[1:]])
        outcomes = []
        for key, event in super().collect():
            task = self._first_tries.pop(key, None)
            if task is not None and is_backend_failure(event):
                self._paused.append((time.monotonic() + PAUSE_SECONDS, key, task))
            else:
                outcomes.append((key, event))
        return outcomes
