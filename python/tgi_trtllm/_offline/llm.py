"""`tgi_trtllm.LLM`."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import aclosing, closing, nullcontext
from itertools import islice
from typing import TYPE_CHECKING, overload

from tgi_trtllm._offline.async_events import events_of
from tgi_trtllm._offline.calls import Call, Messages, Params, Prompt
from tgi_trtllm._offline.events import Event, generated_tokens, result_of
from tgi_trtllm._offline.loaded_model import LoadedModel
from tgi_trtllm._offline.params import ChatOptions
from tgi_trtllm._offline.results import Chunk, Result
from tgi_trtllm._offline.runner import TaskGroup, in_order
from tgi_trtllm._options import EngineOptions, RuntimeOptions
from tgi_trtllm._progress import Progress, is_watched

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LLM:
    """A model in this process, with the server's validation, templates and finish reasons.

    Calls from several threads or tasks share one batch. Leaving a call in any way, Ctrl-C
    included, cancels its requests and keeps the model loaded.

    A request that the server would refuse raises `UserError`; a failure of the backend raises
    `RuntimeError`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> None:
        """Loads a Hub id, a checkpoint or an engine. The options are the flags of `serve`."""
        self._model = LoadedModel(RuntimeOptions.of(model, **options))

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the backend and frees its device."""
        self._model.close()

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompts: Prompt,
        params: Params = None,
        *,
        progress: bool | None = None,
        raise_errors: bool = True,
    ) -> Result: ...
    @overload
    def generate(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        progress: bool | None = None,
        raise_errors: bool = True,
    ) -> list[Result]: ...
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        progress: bool | None = None,
        raise_errors: bool = True,
    ) -> Result | list[Result]:
        """Continues text or token ids. Many prompts give a list of results, in their order.

        `params` holds for all prompts, or is a list with an entry for each. `progress` is on by
        default for several prompts in a terminal or a notebook. With `raise_errors=False`, a
        prompt that fails gets a result with an `error`, and the rest go on.
        """
        return self._answer(Call("answer", "prompt", prompts, params, {}), progress, raise_errors)

    @overload
    def chat(
        self,
        messages: Messages,
        params: Params = None,
        *,
        progress: bool | None = None,
        raise_errors: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Result: ...
    @overload
    def chat(
        self,
        messages: Iterable[Messages],
        params: Params = None,
        *,
        progress: bool | None = None,
        raise_errors: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result]: ...
    def chat(
        self,
        messages: Messages | Iterable[Messages],
        params: Params = None,
        *,
        progress: bool | None = None,
        raise_errors: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Result | list[Result]:
        """As `generate`, for one list of OpenAI's messages or many."""
        call = Call("answer", "chat", messages, params, options)
        return self._answer(call, progress, raise_errors)

    def stream(
        self,
        prompts: Prompt | Messages | Iterable[Prompt] | Iterable[Messages],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        """A chunk for each token of what `generate` or `chat` would answer."""
        call = Call("stream", "either", prompts, params, options)
        tasks = call.sendable_tasks()
        with closing(TaskGroup(self._model, eager=True)) as group:
            while True:
                if more := list(islice(tasks, group.capacity - len(group.running))):
                    group.submit(more)
                if not group.running:
                    return
                for index, event in group.collect():
                    call.check(index, event)
                    if isinstance(event, Chunk):
                        yield event

    @overload
    async def generate_async(  # type: ignore[overload-overlap]
        self, prompts: Prompt, params: Params = None, *, raise_errors: bool = True
    ) -> Result: ...
    @overload
    async def generate_async(
        self, prompts: Iterable[Prompt], params: Params = None, *, raise_errors: bool = True
    ) -> list[Result]: ...
    async def generate_async(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        raise_errors: bool = True,
    ) -> Result | list[Result]:
        """`generate` for asyncio."""
        return await self._answer_async(Call("answer", "prompt", prompts, params, {}), raise_errors)

    @overload
    async def chat_async(
        self,
        messages: Messages,
        params: Params = None,
        *,
        raise_errors: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Result: ...
    @overload
    async def chat_async(
        self,
        messages: Iterable[Messages],
        params: Params = None,
        *,
        raise_errors: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result]: ...
    async def chat_async(
        self,
        messages: Messages | Iterable[Messages],
        params: Params = None,
        *,
        raise_errors: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Result | list[Result]:
        """`chat` for asyncio."""
        call = Call("answer", "chat", messages, params, options)
        return await self._answer_async(call, raise_errors)

    async def stream_async(
        self,
        prompts: Prompt | Messages | Iterable[Prompt] | Iterable[Messages],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        call = Call("stream", "either", prompts, params, options)
        async with aclosing(events_of(self._model, call.tasks())) as events:
            async for index, event in events:
                call.check(index, event)
                if isinstance(event, Chunk):
                    yield event

    def _answer(self, call: Call, progress: bool | None, strict: bool) -> Result | list[Result]:
        count = len(call.inputs)
        shown = count > 1 and is_watched() if progress is None else progress
        bar = Progress(count, "Prompts", bar=True) if shown else None

        def note(turn: int, event: Event) -> None:
            if strict:
                call.check(call.order[turn], event)
            if bar:
                bar.advance(tokens=generated_tokens(event))

        work = ((index, call.task(index)) for index in call.order)
        with closing(bar) if bar else nullcontext(), closing(TaskGroup(self._model)) as group:
            runs = in_order(group, work, note)
            found = {at: result_of(event, call.inputs[at]) for run in runs for at, event in run}
        return found[0] if call.single else [found[index] for index in range(count)]

    async def _answer_async(self, call: Call, strict: bool) -> Result | list[Result]:
        found = {}
        async with aclosing(events_of(self._model, call.tasks())) as events:
            async for index, event in events:
                if strict:
                    call.check(index, event)
                found[index] = result_of(event, call.inputs[index])
        return found[0] if call.single else [found[index] for index in range(len(found))]
