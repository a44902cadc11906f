"""The three stages of the Ray Data processor.

Rows cross the engine's actor pickled. So Arrow need not understand a user's columns, and the work
on them is done by other processes than the one whose GIL the engine needs.
"""

import logging
import os
import pickle
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._offline.async_events import events_of
from tgi_trtllm._offline.loaded_model import LoadedModel
from tgi_trtllm._offline.results import Output, result_of
from tgi_trtllm._offline.runner import EngineStopped
from tgi_trtllm._offline.tasks import refusal
from tgi_trtllm._options import RuntimeOptions

logger = logging.getLogger(__name__)

RowFunction = Callable[[dict[str, Any]], dict[str, Any]]
ERROR_COLUMN = "__inference_error__"


def prepare(row: dict[str, Any], tasks: RowTasks, preprocess: RowFunction | None) -> dict[str, Any]:
    # A row that an earlier processor failed lacks the columns that `preprocess` expects.
    if isinstance(error := row.get(ERROR_COLUMN), str) and error:
        return {"row": pickle.dumps(dict(row)), "task": pickle.dumps(refusal(error))}
    row = {**row, **(preprocess(row) if preprocess else {})}
    return {"row": pickle.dumps(row), "task": pickle.dumps(tasks.task(row))}


class EngineActor:
    """The actor. Ray runs several of its calls at once, and they share the engine's batch."""

    def __init__(self, options: RuntimeOptions) -> None:
        self._model = LoadedModel(options)

    async def __call__(self, batch: Any) -> AsyncIterator[Any]:
        started = time.monotonic()
        # A row that was refused already holds its event, and every other a task in its place.
        events = [pickle.loads(task) for task in batch["task"].to_pylist()]
        seconds = [0.0] * len(events)
        try:
            async with aclosing(events_of(self._model, list(events))) as answers:
                async for index, event in answers:
                    events[index] = event
                    seconds[index] = time.monotonic() - started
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


def finish(carried: dict[str, Any], postprocess: RowFunction | None) -> dict[str, Any]:
    row = pickle.loads(carried["row"])
    result = result_of(pickle.loads(carried["event"]), row.get("prompt"))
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
