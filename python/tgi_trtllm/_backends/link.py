"""A Python backend's open end of the bridge."""

from collections.abc import Callable
from dataclasses import asdict, replace
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tgi_trtllm import _native
from tgi_trtllm._contract import (
    Adapter,
    Cancel,
    Capabilities,
    Grammar,
    Image,
    Limits,
    Request,
    Sampling,
    Stats,
    Step,
)

if TYPE_CHECKING:
    from tgi_trtllm._images.loader import ImageLoader

GrammarCheck = Callable[[Grammar], Grammar | str | None]
"""Says why a grammar cannot be enforced, or gives one to submit in its place, or None. The router
calls it from its own threads."""


def native_grammar_check(check: GrammarCheck) -> Callable[[dict[str, Any]], Any]:
    def native(fields: dict[str, Any]) -> dict[str, str] | str | None:
        verdict = check(Grammar(**fields))
        return asdict(verdict) if isinstance(verdict, Grammar) else verdict

    return native


def native_adapter_hooks(
    load: Callable[[Adapter], None], unload: Callable[[int], None]
) -> tuple[Callable[[dict[str, Any]], None], Callable[[int], None]]:
    return lambda fields: load(Adapter(**fields)), unload


def native_image_hooks(loader: "ImageLoader | None") -> "_native.ImageHooks | None":
    if loader is None:
        return None
    family = loader.family
    tokens = {"placeholder": family.placeholder, "marker": family.marker, "id": loader.token_id}
    return tokens, loader.wait_for_room, loader.load


class Link:
    """Opens the port, which tells the router that the backend is loaded and warm.

    As a context manager, it reports an exception as the backend's death.
    """

    def __init__(
        self,
        port: _native.Port,
        limits: Limits,
        capabilities: Capabilities,
        check_grammar: GrammarCheck | None,
        load_adapter: Callable[[Adapter], None] | None = None,
        unload_adapter: Callable[[int], None] | None = None,
        images: "ImageLoader | None" = None,
    ) -> None:
        """The router calls the last four from threads of its own. `load_adapter` raises
        `UserError` for an adapter that cannot be applied exactly."""
        check = native_grammar_check(check_grammar) if check_grammar else None
        hooks = None
        if load_adapter and unload_adapter:
            hooks = native_adapter_hooks(load_adapter, unload_adapter)
        if images:
            capabilities = replace(capabilities, options=capabilities.options | {"images"})
        self._channel = port.open(
            asdict(limits), asdict(capabilities), check, hooks, native_image_hooks(images)
        )

    def __enter__(self) -> "Link":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self.fail(f"{type(error).__name__}: {error}")

    def receive(self, *, wait: bool) -> list[Request | Cancel] | None:
        """The commands so far; with `wait`, parks until there is one. None means shut down."""
        commands = self._channel.receive(wait)
        if commands is None:
            return None
        return [Cancel(id) if fields is None else _request(id, fields) for id, fields in commands]

    def send(self, step: Step) -> None:
        """Call once for every step, even an empty one: this is also the heartbeat."""
        self._channel.send(step.ids, step.tokens, step.logprobs, step.updates)

    def report(self, stats: Stats) -> None:
        self._channel.report(vars(stats))

    def fail(self, reason: str) -> None:
        self._channel.fail(reason)


def _request(id: int, fields: dict[str, Any]) -> Request:
    fields["sampling"] = Sampling(**fields["sampling"])
    if fields["grammar"] is not None:
        fields["grammar"] = Grammar(**fields["grammar"])
    if placed := fields.get("images"):
        fields["images"] = [Image(one.digest, start, end, one.inputs) for start, end, one in placed]
    return Request(id, **fields)
