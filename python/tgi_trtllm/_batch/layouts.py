"""The two kinds of job: OpenAI's batch format, and rows with columns."""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from tgi_trtllm._batch.columns import INPUT_COLUMNS, MODEL_COLUMN, OPENAI_COLUMNS, ROW_COLUMNS
from tgi_trtllm._batch.defaults import ROUTES, RouteDefaults
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.row import Row, with_standard_names
from tgi_trtllm._jobs.files.values import from_arrow
from tgi_trtllm._offline.events import Event, Refused, Response, generated_tokens, result_of
from tgi_trtllm._offline.tasks import Task, to_json

# Inside a JSON string the quotes would be escaped, so this matches only the field.
_GENERATED = re.compile(r'"(?:completion|output)_tokens":(\d+)')


class Answer(NamedTuple):
    json: str
    """What is added to the row, on one line."""
    error: str | None


class OpenAiLayout:
    """Each body goes to the server's own handler, and the response is kept as it is."""

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = RouteDefaults(defaults)

    def task(self, given: Row) -> Task | Refused:
        row = with_standard_names(given.values, OPENAI_COLUMNS)
        if given.batch is not None:
            row = from_arrow(row)
        url, body = row.get("url"), row.get("body")
        if not isinstance(url, str) or url not in ROUTES:
            return Refused(f"`url` must be one of {', '.join(ROUTES)}, not {url!r}")
        if str(row.get("method") or "POST").strip().upper() != "POST":
            return Refused("`method` must be POST")
        if not isinstance(body, dict):
            return Refused("`body` must be an object")
        if body.get("stream"):
            return Refused("`stream` cannot be used in a batch")
        try:
            return Task(url, to_json(self._defaults.apply(url, body)))
        except UserError as error:
            return Refused(str(error))

    def tokens(self, event: Event) -> int:
        found = _GENERATED.search(event.body) if isinstance(event, Response) else None
        return int(found[1]) if found else 0

    def answer(self, event: Event) -> Answer:
        unique = uuid.uuid4().hex
        response, error = "null", None
        if not isinstance(event, Response):
            error = {"code": "invalid_request", "message": result_of(event).error}
        else:
            status, body = event.status, event.body
            response = f'{{"status_code":{status},"request_id":"req_{unique}","body":{body}}}'
            if status != 200:
                details = json.loads(body)["error"]
                error = {"code": details["code"] or details["type"], "message": details["message"]}
        line = f'{{"id":"batch_req_{unique}","response":{response},"error":{json.dumps(error)}}}'
        return Answer(line, error["message"] if error else None)

    def output_row(self, row: Mapping[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        custom_id = with_standard_names(row, OPENAI_COLUMNS).get("custom_id")
        return {"id": answer["id"], "custom_id": custom_id, **answer}


class ColumnLayout:
    """Keeps a row's columns, and adds the answer's after them."""

    def __init__(
        self,
        defaults: Mapping[str, Any],
        chat: bool,
        columns: Collection[str],
        prompt_column: str | None,
        has_adapters: bool,
    ) -> None:
        refused = ("logprobs", "prompt_logprobs")
        self._tasks = RowTasks(
            defaults, prompts_are_chats=chat, has_adapters=has_adapters, refused=refused
        )
        self._prompt_column = prompt_column
        kinds: dict[str, type] = {
            "generated_text": str,
            "reasoning": str,
            **({"tool_calls": list} if "tools" in columns else {}),
            "finish_reason": str,
            "num_input_tokens": int,
            "num_generated_tokens": int,
            "error": str,
        }
        self._names = {name: _free_name(name, columns) for name in kinds}
        self.kinds = {self._names[name]: {kind} for name, kind in kinds.items()}

    def task(self, row: Row) -> Task | Refused:
        values = {
            name: row.values[name] for name in (*ROW_COLUMNS, MODEL_COLUMN) if name in row.values
        }
        if self._prompt_column:
            values |= dict.fromkeys(INPUT_COLUMNS) | {"prompt": row.values.get(self._prompt_column)}
        return self._tasks.task(values if row.batch is None else from_arrow(values))

    def tokens(self, event: Event) -> int:
        return generated_tokens(event)

    def answer(self, event: Event) -> Answer:
        result = result_of(event)
        values: dict[str, Any] = {"error": result.error}
        for output in result.outputs:
            values |= {
                "generated_text": output.text,
                "reasoning": output.reasoning or None,
                "tool_calls": [asdict(call) for call in output.tool_calls],
                "finish_reason": output.finish_reason,
                "num_input_tokens": len(result.prompt_token_ids),
                "num_generated_tokens": len(output.token_ids),
            }
        named = {free: values.get(name) for name, free in self._names.items()}
        return Answer(json.dumps(named), result.error)

    def output_row(self, row: Mapping[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        return {**row, **answer}


def _free_name(name: str, taken: Collection[str]) -> str:
    """An earlier job's output can be the input, and keeps its answers."""
    free, count = name, 1
    while free in taken:
        count += 1
        free = f"{name}_{count}"
    return free
