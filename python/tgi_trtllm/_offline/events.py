"""What comes back for a task: any number of `Chunk`s, and then exactly one other event.

These mirror `Event` in router/src/serving/in_process.rs, and can be pickled to cross to Ray.
"""

from dataclasses import dataclass, replace
from typing import Any

from tgi_trtllm._offline.results import Chunk, Output, Result, ToolCall


class EngineStopped(RuntimeError):
    """The backend died or was closed, which is no request's fault."""


@dataclass(frozen=True, slots=True)
class Streamed:
    """A stream has ended."""


@dataclass(frozen=True, slots=True)
class Response:
    """What an HTTP route answered."""

    status: int
    body: str


@dataclass(frozen=True, slots=True)
class Refused:
    """The request is at fault. One that cannot even be sent has this in place of its task."""

    message: str


@dataclass(frozen=True, slots=True)
class Failed:
    """The backend failed this request, and goes on."""

    message: str


Event = Chunk | Streamed | Result | Response | Refused | Failed


def read_event(fields: dict[str, Any], prompt_index: int) -> Event:
    """Takes an event as the router's inbox gives it. Raises if the backend is gone."""
    match fields.pop("kind"):
        case "chunk":
            output = _with_calls(fields["output"])
            return Chunk(prompt_index=prompt_index, output_index=fields["index"], **output)
        case "streamed":
            return Streamed()
        case "answer":
            fields["outputs"] = [Output(**_with_calls(output)) for output in fields["outputs"]]
            return Result(**fields)
        case "response":
            return Response(**fields)
        case "refused":
            return Refused(**fields)
        case "failed":
            return Failed(**fields)
        case _:
            raise EngineStopped(fields["message"])


def result_of(event: Event, prompt: object = None) -> Result:
    """For the event of an "answer" task. The router does not send a text prompt back."""
    text = prompt if isinstance(prompt, str) else None
    match event:
        case Refused(message) | Failed(message):
            return Result(error=message, prompt=text)
        case Result():
            return event if event.prompt or text is None else replace(event, prompt=text)
    raise TypeError(f"A {type(event).__name__} holds no result.")


def generated_tokens(event: Event) -> int:
    outputs = event.outputs if isinstance(event, Result) else ()
    return sum(len(output.token_ids) for output in outputs)


def _with_calls(output: dict[str, Any]) -> dict[str, Any]:
    output["tool_calls"] = [ToolCall(*call) for call in output["tool_calls"]]
    return output
