"""Reads the arguments of one call of `LLM`: one input or many, and their parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, cast

from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.params import ChatOptions, SamplingParams, require_known, sampling_params
from tgi_trtllm._offline.tasks import Action, Event, Task, TaskMaker

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
_OneParams = SamplingParams | Mapping[str, Any] | None
Params = _OneParams | Sequence[_OneParams]


class Call:
    def __init__(
        self,
        action: Action,
        form: Literal["prompt", "chat", "either"],
        given: Any,
        params: Params,
        chat: Mapping[str, Any],
    ) -> None:
        require_known(chat, ChatOptions.__annotations__, "an option of a chat")
        given = _listed(given)
        self.single = isinstance(given, str) or _starts_with(given, Integral, Mapping)
        self.inputs: Sequence[Any] = [given] if self.single else given
        first = self.inputs[0] if self.inputs else None
        holds_messages = isinstance(first, Sequence) and _starts_with(first, Mapping)
        if form == "prompt" and holds_messages:
            raise UserError("`generate` takes text or token ids. Give messages to `chat`.")
        if form == "chat" and isinstance(first, str):
            raise UserError('`chat` takes messages, such as [{"role": "user", "content": "Hi"}].')
        self._is_chat = form == "chat" or holds_messages
        if chat and not self._is_chat:
            raise UserError(f"`{next(iter(chat))}` is for messages, not for text or token ids.")

        count = len(self.inputs)
        if not isinstance(params, list | tuple):
            shared = sampling_params(cast("_OneParams", params))
            self._makers = [TaskMaker(action, shared, chat)] * count
        elif len(params) == count:
            self._makers = [TaskMaker(action, sampling_params(each), chat) for each in params]
        else:
            raise UserError(
                f"There are {count} prompts and {len(params)} sets of sampling parameters. "
                "Give one set for all, or one for each."
            )

    def tasks(self) -> Iterator[Task]:
        for maker, given in zip(self._makers, self.inputs, strict=True):
            yield maker.chat(given) if self._is_chat else maker.prompt(given)

    def check(self, index: int, event: Event) -> None:
        """Raises the error that the event holds, if any."""
        if "message" in event:
            kind = UserError if event["kind"] == "refused" else RuntimeError
            raise kind(event["message"] if self.single else f"Prompt {index}: {event['message']}")


def _listed(given: Any) -> Any:
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise UserError(
            "Give text, a list of token ids, a list of messages, or a list of any of these, "
            f"not {type(given).__name__}."
        )
    return given if isinstance(given, str) else list(given)


def _starts_with(items: Sequence[Any], *kinds: type) -> bool:
    return len(items) > 0 and isinstance(items[0], kinds)
