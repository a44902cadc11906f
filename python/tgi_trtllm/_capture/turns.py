"""Renders a conversation, and finds the text in it that the assistant wrote."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Span = tuple[int, int]
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")


class BadRow(Exception):
    """Says why one row cannot be captured."""


def render_with_turns(
    row: Mapping[str, Any], description: Mapping[str, Any], turn_ends: Sequence[str]
) -> tuple[str, list[Span]]:
    from transformers.utils.chat_template_utils import render_jinja_template

    templates, tools = description["chat_templates"], row.get("tools")
    template = (tools and templates.get("tool_use")) or templates.get("default")
    if not template:
        raise BadRow("the model has no chat template: pass --chat-template")
    messages = _messages(row["messages"])
    marked = bool(_MARKS_TURNS.search(template))

    def run(count: int, **options: bool) -> Any:
        try:
            return render_jinja_template(
                [messages[:count]],
                tools=tools,
                chat_template=template,
                **description["special_tokens"] | (row.get("chat_template_kwargs") or {}) | options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template refused it ({error})") from None

    def render(count: int, prompting: bool) -> str:
        return str(run(count, add_generation_prompt=prompting)[0][0])

    (text,), spans = run(len(messages), return_assistant_tokens_mask=marked)
    return text, list(spans[0] if marked else _turns(text, messages, render, turn_ends))


def _turns(
    text: str,
    messages: list[dict[str, Any]],
    render: Callable[[int, bool], str],
    turn_ends: Sequence[str],
) -> Iterator[Span]:
    """Each runs from where the model would have been prompted through the token that ends it."""
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        prompt, through = render(index, True), render(index + 1, False)
        # A template may open a reasoning block in a prompt, and keep it only in the last turn.
        start = _shared_length(prompt, text)
        settled = _shared_length(prompt, render(index, False))
        exact = text.startswith(through)
        limit = len(through.rstrip()) if exact else len(text)
        ends = [at + len(end) for end in turn_ends if (at := text.find(end, start, limit)) >= 0]
        if start < settled or not (ends or exact):
            raise BadRow(
                "the chat template rewrites earlier turns, so the assistant's cannot be found: "
                "give input_ids and loss_mask"
            )
        yield start, min(ends, default=limit)


def _shared_length(one: str, other: str) -> int:
    """Of the start that they have in common."""
    return bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))


def _messages(given: Any) -> list[dict[str, Any]]:
    """As the server hands them to a template: text parts joined, and arguments parsed."""
    if not isinstance(given, list) or not given:
        raise BadRow("messages must be a list that is not empty")
    try:
        for message in given:
            if not isinstance(message["role"], str):
                raise TypeError
            if isinstance(message.get("content"), list):
                message["content"] = "".join(part["text"] for part in message["content"])
            for call in message.get("tool_calls") or ():
                function = call.get("function", call)
                if isinstance(function.get("arguments"), str):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadRow("each message needs a role, and text or tool calls in OpenAI's form") from None
    return given
