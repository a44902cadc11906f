"""Reads the arguments of one call of `LLM`: one input or many, and their parameters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, cast

from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.events import Event, Failed, Refused
from tgi_trtllm._offline.params import ChatOptions, SamplingParams, require_known, sampling_params
from tgi_trtllm._offline.tasks import Action, Task, TaskMaker
from tgi_trtllm._plain import plain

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
        # A column of text may begin with a number.
        are_ids = _starts_with(given, Integral) and not any(isinstance(id, str) for id in given)
        self.single = isinstance(given, str) or are_ids or _starts_with(given, Mapping)
        self.inputs: Sequence[Any] = [given] if self.single else given
        first = plain(self.inputs[0]) if self.inputs else None
        holds_messages = isinstance(first, Sequence) and _starts_with(first, Mapping)
        if form == "prompt" and holds_messages:
            raise UserError("`generate` takes text or token ids. Give messages to `chat`.")
        if form == "chat" and isinstance(first, str):
            raise UserError('`chat` takes messages, such as [{"role": "user", "content": "Hi"}].')
        self._is_chat = form == "chat" or holds_messages
        if chat and not self._is_chat:
            raise UserError(f"`{next(iter(chat))}` is for messages, not for text or token ids.")

        self._action, self._chat = action, chat
        self._shared: TaskMaker | None = None
        count = len(self.inputs)
        if not isinstance(params, list | tuple):
            self._shared = self._maker(cast("_OneParams", params))
            self._params: Sequence[_OneParams] = [None] * count
        elif len(params) == count:
            self._params = params
        else:
            raise UserError(
                f"There are {count} prompts and {len(params)} sets of sampling parameters. "
                "Give one set for all, or one for each."
            )
        self.order = sorted(range(count), key=lambda index: _priority(self._params[index]))
        """Only so many inputs are with the backend at a time, so the urgent ones go first."""

    def task(self, index: int) -> Task | Refused:
        """An input that cannot even be sent has its refusal in place of a task."""
        try:
            maker, given = self._shared or self._maker(self._params[index]), self.inputs[index]
            return maker.chat(given) if self._is_chat else maker.prompt(given)
        except UserError as error:
            return Refused(str(error))

    def tasks(self) -> list[Task | Refused]:
        return [self.task(index) for index in range(len(self.inputs))]

    def sendable_tasks(self) -> Iterator[tuple[int, Task]]:
        """Each with its position. Raises at a refusal."""
        for index in self.order:
            if isinstance(task := self.task(index), Refused):
                self.check(index, task)
            else:
                yield index, task

    def check(self, index: int, event: Event) -> None:
        """Raises the error that the event holds, if any."""
        if isinstance(event, Refused | Failed):
            kind = UserError if isinstance(event, Refused) else RuntimeError
            raise kind(event.message if self.single else f"Prompt {index}: {event.message}")

    def _maker(self, params: _OneParams) -> TaskMaker:
        return TaskMaker(self._action, sampling_params(params), self._chat)


def _priority(params: object) -> float:
    """The router refuses what is not a number."""
    fields = vars(params) if isinstance(params, SamplingParams) else params
    priority = fields.get("priority") if isinstance(fields, Mapping) else None
    return priority if isinstance(priority := plain(priority), int | float) else 0


def _listed(given: Any) -> Any:
    # Iterating over a data frame gives the names of its columns.
    if hasattr(type(given), "columns"):
        raise UserError('Give one column, such as table["prompt"], not the whole table.')
    given = plain(given)
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise UserError(
            "Give text, a list of token ids, a list of messages, or a list of any of these, "
            f"not {type(given).__name__}."
        )
    return given if isinstance(given, str) else list(given)


def _starts_with(items: Sequence[Any], *kinds: type) -> bool:
    return len(items) > 0 and isinstance(items[0], kinds)
