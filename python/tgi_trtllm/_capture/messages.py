"""Fits a row's messages to a chat template as the server does, or says what would be lost."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

Messages = list[dict[str, Any]]
Render = Callable[..., str]
"""Takes messages, and variables for the template."""

MARK = "marked_text"
"""Put in the place of something, it shows whether and where a template prints that."""
CURE = "give input_ids and loss_mask"
_NO_CONTENT: Messages = [{}, {"content": ""}, {"content": None}]
_MARKED_TOOL = {
    "type": "function",
    "function": {
        "name": MARK,
        "description": "",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class BadRow(Exception):
    """Says why one row cannot be captured."""


def fit_messages(given: Any, template: str, render: Render, *, has_tools: bool) -> Messages:
    messages = _checked(given, knows_developer=bool(re.search("['\"]developer['\"]", template)))
    if not _prints(render, MARK) and _prints(render, _parts(MARK)):
        for message in messages:
            message["content"] = _parts(message.get("content", ""))
    messages = _with_calls_printed(messages, render)
    if has_tools and MARK not in render(messages, tools=[_MARKED_TOOL]):
        raise BadRow(f"the chat template does not print tools: {CURE}")
    return messages


def marked(message: dict[str, Any]) -> dict[str, Any]:
    in_parts = isinstance(message.get("content"), list)
    return message | {"content": _parts(MARK) if in_parts else MARK}


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _prints(render: Render, content: Any) -> bool:
    try:
        return MARK in render([{"role": "user", "content": content}])
    except BadRow:
        return False


def _with_calls_printed(messages: Messages, render: Render) -> Messages:
    """Templates differ in what they want for the content beside a call."""
    if all("content" in message and not message.get("tool_calls") for message in messages):
        return messages
    refusals = []
    for filler in _NO_CONTENT:
        filled = [filler | message for message in messages]
        probe = deepcopy(filled)
        calls = [call for message in probe for call in message.get("tool_calls") or ()]
        for call in calls:
            call.get("function", call)["name"] = MARK
        try:
            if render(probe).count(MARK) >= len(calls):
                return filled
        except BadRow as refusal:
            refusals.append(refusal)
    if len(refusals) == len(_NO_CONTENT):
        raise refusals[1]  # The other two may only be about the filler.
    raise BadRow(f"the chat template does not print tool calls: {CURE}")


def _checked(given: Any, *, knows_developer: bool) -> Messages:
    """With text parts joined, null content left out, and arguments parsed."""
    if not isinstance(given, list) or not given:
        raise BadRow("messages must be a list that is not empty")
    try:
        for message in given:
            if not isinstance(message["role"], str):
                raise TypeError
            if message["role"] == "developer" and not knows_developer:
                message["role"] = "system"
            content = message.pop("content", None)
            if isinstance(content, list):
                content = "".join(part["text"] for part in content)
            if isinstance(content, str):
                message["content"] = content
            elif content is not None or message["role"] not in ("assistant", "tool"):
                raise TypeError
            for call in message.get("tool_calls") or ():
                function = call.get("function", call)
                if isinstance(function.get("arguments"), str):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadRow("each message needs a role, and text or tool calls in OpenAI's form") from None
    return given
