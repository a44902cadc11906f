"""Renders a conversation, and finds the text in it that the assistant wrote."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tgi_trtllm._capture.messages import CURE, MARK, BadRow, Messages, Render, fit_messages, marked

Span = tuple[int, int]
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_DECIDED_HERE = ("tools", "add_generation_prompt", "continue_final_message")


def render_with_turns(
    row: Mapping[str, Any], description: Mapping[str, Any], turn_ends: Sequence[str]
) -> tuple[str, list[Span]]:
    from transformers.utils.chat_template_utils import render_jinja_template

    templates, tools = description["chat_templates"], row.get("tools")
    template = (tools and templates.get("tool_use")) or templates.get("default")
    if not template:
        raise BadRow("the model has no chat template: pass --chat-template")
    variables = row.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict) or not variables.keys().isdisjoint(_DECIDED_HERE):
        raise BadRow(f"chat_template_kwargs must be an object without {', '.join(_DECIDED_HERE)}")
    marks_turns = bool(_MARKS_TURNS.search(template))

    def run(messages: Messages, **options: Any) -> Any:
        try:
            return render_jinja_template(
                [messages],
                chat_template=template,
                **description["special_tokens"] | variables | {"tools": tools} | options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template refused it ({error})") from None

    def render(messages: Messages, **options: Any) -> str:
        return str(run(messages, **options)[0][0])

    messages = fit_messages(row["messages"], template, render, has_tools=bool(tools))
    (text,), spans = run(messages, return_assistant_tokens_mask=marks_turns)
    return text, list(spans[0] if marks_turns else _turns(text, messages, render, turn_ends))


def _turns(
    text: str, messages: Messages, render: Render, turn_ends: Sequence[str]
) -> Iterator[Span]:
    """Each runs from where the model would have been prompted through the token that ends it."""
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        before, own, after = messages[:index], messages[: index + 1], messages[index + 1 :]
        prompt, through = render(before, add_generation_prompt=True), render(own)
        # A template may open a reasoning block in a prompt, and keep it only in the last turn.
        start = _shared_length(prompt, text)
        settled = _shared_length(prompt, render(before))
        if text.startswith(through) or not after:
            limit = len(through.rstrip())
            fallback: int | None = limit
        else:
            limit = _shared_length(render([*own, marked(after[0]), *after[1:]]), text)
            # An earlier turn may close with a token that does not end generation.
            fallback = None
            if isinstance(content := message.get("content"), str) and not message.get("tool_calls"):
                longer = message | {"content": content + MARK}
                fallback = _shared_length(render([*before, longer, *after]), text) + 1
        ends = [at + len(end) for end in turn_ends if (at := text.find(end, start, limit)) >= 0]
        stop = min(ends, default=fallback)
        if start < settled or stop is None or stop > limit:
            raise BadRow(
                "the chat template rewrites earlier turns, so the assistant's cannot be found: "
                + CURE
            )
        yield start, stop


def _shared_length(one: str, other: str) -> int:
    """Of the start that they have in common."""
    return bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))
