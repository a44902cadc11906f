"""The three stages of the Ray Data processor.

Rows cross the engine's actor pickled. So Arrow need not understand a user's columns, and the work
on them is done by other processes than the one whose GIL the engine needs.
"""

import asyncio
import logging
import os
import pickle
import time
import uuid
from collections.abc import AsyncIterator, Callable, Container, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import asdict
from itertools import chain
from typing import Any

import pyarrow as pa

from tgi_trtllm._batch.columns import MODEL_COLUMN, ROW_COLUMNS
from tgi_trtllm._batch.retries import PAUSE_SECONDS, is_backend_failure
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.values import from_arrow
from tgi_trtllm._offline.async_events import events_of
from tgi_trtllm._offline.events import EngineStopped, Refused, result_of
from tgi_trtllm._offline.loaded_model import LoadedModel
from tgi_trtllm._offline.results import Output
from tgi_trtllm._options import RuntimeOptions

logger = logging.getLogger(__name__)

RowFunction = Callable[[dict[str, Any]], dict[str, Any]]
ERROR_COLUMN = "__inference_error__"


def prepare(row: dict[str, Any], tasks: RowTasks, preprocess: RowFunction | None) -> dict[str, Any]:
    # A row that an earlier processor failed lacks the columns that `preprocess` expects.
    if isinstance(error := row.get(ERROR_COLUMN), str) and error:
        return {"row": pickle.dumps(dict(row)), "task": pickle.dumps(Refused(error))}
    row = dict(row)
    # Holding the objects keeps their ids from being used again.
    in_dataset = {id(each): each for value in row.values() for each in _containers(value)}
    row |= preprocess(row) if preprocess else {}
    names = (*ROW_COLUMNS, MODEL_COLUMN)
    asked = {name: _restored(row[name], in_dataset) for name in names if name in row}
    return {"row": pickle.dumps(row), "task": pickle.dumps(tasks.task(asked))}


def _containers(value: Any) -> Iterator[Any]:
    is_array = getattr(value, "dtype", None) == "O"
    if is_array or isinstance(value, dict | list):
        yield value
        items = value.values() if isinstance(value, dict) else value
        # A list has one type, so one of token ids need not be searched.
        if isinstance(value, dict) or not (len(value) and isinstance(value[0], int | float | str)):
            yield from chain.from_iterable(map(_containers, items))


def _restored(value: Any, in_dataset: Container[int]) -> Any:
    """Drops the nulls that Arrow added to the dataset's values, and keeps those of `preprocess`."""
    if id(value) in in_dataset:
        return from_arrow(value)
    if isinstance(value, dict):
        return {key: _restored(item, in_dataset) for key, item in value.items()}
    return [_restored(item, in_dataset) for item in value] if isinstance(value, list) else value


class EngineActor:
    """The actor. Ray runs several of its calls at once, and they share the engine's batch."""

    def __init__(self, options: RuntimeOptions) -> None:
        self._model = LoadedModel(options)

    async def __call__(self, batch: Any) -> AsyncIterator[Any]:
        started = time.monotonic()
        # A row that was refused already holds its event, and every other a task in its place.
        tasks = [pickle.loads(task) for task in batch["task"].to_pylist()]
        events, seconds = list(tasks), [0.0] * len(tasks)

        async def answer(rows: Sequence[int]) -> None:
            async with aclosing(events_of(self._model, [tasks[row] for row in rows])) as answers:
                async for index, event in answers:
                    events[rows[index]] = event
                    seconds[rows[index]] = time.monotonic() - started

        try:
            await answer(range(len(tasks)))
            if failed := [row for row, event in enumerate(events) if is_backend_failure(event)]:
                await asyncio.sleep(PAUSE_SECONDS)
                await answer(failed)
        except EngineStopped as error:
            # Ray restarts an actor that dies and runs its batches again, but not one that raises.
            logger.error("The engine died, so its actor exits: %s", error)
            os._exit(1)
        yield pa.table(
            {
                "row": batch["row"],
                "event": pa.array(map(pickle.dumps, events), pa.binary()),
                "seconds": pa.array(seconds, pa.float64()),
                "batch": pa.array([uuid.uuid4().hex] * len(events), pa.string()),
            }
        )


def finish(
    carried: dict[str, Any], postprocess: RowFunction | None, continue_on_error: bool = True
) -> dict[str, Any]:
    row = pickle.loads(carried["row"])
    result = result_of(pickle.loads(carried["event"]), row.get("prompt"))
    if result.error and not continue_on_error:
        raise UserError(f"A row failed, and `should_continue_on_error` is false: {result.error}")
    output = result.outputs[0] if result.outputs else None
    scores = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=False)
    params = row.pop("sampling_params", None)
    row |= {
        "prompt": result.prompt,
        "prompt_token_ids": result.prompt_token_ids,
        "num_input_tokens": len(result.prompt_token_ids),
        "generated_text": result.text,
        "generated_tokens": result.token_ids,
        "num_generated_tokens": len(result.token_ids),
        "finish_reason": result.finish_reason or "",
        "reasoning": output.reasoning if output else "",
        "tool_calls": [asdict(call) for call in output.tool_calls] if output else [],
        "logprobs": _logprobs(output) if output else None,
        "prompt_logprobs": [_scored(id, logprob) for id, logprob in scores] or None,
        "embeddings": None,
        "metrics": {"num_cached_tokens": result.cached_tokens},
        "request_id": uuid.uuid4().hex,
        "batch_uuid": carried["batch"],
        "time_taken_llm": carried["seconds"],
        "params": str(params or {}),
        ERROR_COLUMN: result.error or "",
    }
    if postprocess is None or result.error:
        return dict(row)
    return {**postprocess(row), ERROR_COLUMN: ""}


def _logprobs(output: Output) -> list[dict[int, Mapping[str, Any]]] | None:
    """In vLLM's shape: for each position, the chosen token and then the likeliest."""
    if output.logprobs is None:
        return None
    tops = output.top_logprobs or [{}] * len(output.token_ids)
    return [
        {chosen: {"logprob": logprob, "rank": None}}
        | {id: {"logprob": value, "rank": rank} for rank, (id, value) in enumerate(top.items(), 1)}
        for chosen, logprob, top in zip(output.token_ids, output.logprobs, tops, strict=True)
    ]


def _scored(id: int, logprob: float | None) -> dict[int, Mapping[str, Any]] | None:
    return None if logprob is None else {id: {"logprob": logprob, "rank": None}}
