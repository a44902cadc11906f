from collections.abc import Callable
from typing import Any

from tgi_trtllm._contract import Update

ImageHooks = tuple[
    dict[str, Any], Callable[[], bool], Callable[[list[bytes], int], list[tuple[str, int, Any]]]
]

class Port:
    @property
    def tokenizer_json(self) -> str: ...
    @property
    def eos_token_ids(self) -> list[int]: ...
    @property
    def image_limits(self) -> dict[str, int] | None: ...
    def fail(self, reason: str) -> None: ...
    def open(
        self,
        limits: dict[str, Any],
        capabilities: dict[str, Any],
        check_grammar: Callable[[dict[str, str]], dict[str, str] | str | None] | None,
        adapter_hooks: tuple[Callable[[dict[str, Any]], None], Callable[[int], None]] | None,
        image_hooks: ImageHooks | None,
    ) -> Channel: ...

class Channel:
    def receive(self, wait: bool) -> list[tuple[int, dict[str, Any] | None]] | None: ...
    def send(
        self, ids: list[int], tokens: list[int], logprobs: list[float], updates: list[Update]
    ) -> None: ...
    def report(self, stats: dict[str, int]) -> None: ...
    def fail(self, reason: str) -> None: ...

class Executor:
    def __init__(self, adapter: str, config: dict[str, Any], leader: bool) -> None: ...
    @property
    def kv_tokens(self) -> int: ...
    def serve(
        self,
        port: Port,
        limits: dict[str, Any],
        capabilities: dict[str, Any],
        check_grammar: Callable[[dict[str, str]], dict[str, str] | str | None] | None,
        adapter_hooks: tuple[Callable[[dict[str, Any]], None], Callable[[int], None]] | None,
    ) -> None: ...
    def load_lora(self, id: int, rows: list[int], weights: bytes, bfloat16: bool) -> None: ...
    def unload_lora(self, id: int) -> None: ...
    def fail(self, reason: str) -> None: ...
    def close(self) -> None: ...

def run_synthetic(
    port: Port, options: dict[str, Any], image_hooks: ImageHooks | None = None
) -> None: ...
def sampling_default_names() -> list[str]: ...

class Router:
    """The tokenizer, the templates and the router's end of the bridge. It opens no socket."""

    def __init__(self, config: dict[str, Any]) -> None: ...
    @property
    def port(self) -> Port: ...
    def wait(self) -> dict[str, int]:
        """Waits for the backend and returns its limits. RuntimeError says why it did not start."""

    def close(self) -> None: ...

class TranscriptEncoder:
    """The tokenizer and the templates alone. It takes the `config` of `Router`."""

    def __init__(self, config: dict[str, Any]) -> None: ...
    def encode(self, body: str) -> tuple[list[int], list[bool]]:
        """The ids of a finished chat request, and for each whether the assistant wrote it."""

class Inbox:
    def take(self, count: int, seconds: float) -> list[tuple[int, dict[str, Any]]]:
        """Every event so far, once there are `count` or `seconds` have passed."""

    def fileno(self) -> int: ...
    def cancel(self, keys: list[int]) -> None: ...

class Offline:
    """Runs a router for callers in this process."""

    def __init__(self, router: Router, watchdog_seconds: float) -> None: ...
    def submit(self, inbox: Inbox, tasks: list[tuple[int, Any]]) -> None: ...
    def close(self) -> bool:
        """True if the backend had died or hung."""

class Server:
    """Binds at once and answers liveness probes. It takes over SIGTERM and SIGINT."""

    def __init__(self, config: dict[str, Any]) -> None: ...
    @property
    def port(self) -> int: ...
    def serve(self, router: Router, fetch_adapter: Callable[[str], str] | None) -> None:
        """Returns once a signal has drained the server. RuntimeError says why the backend died.

        With `fetch_adapter`, which gives a Hub id's or a path's folder, clients may add adapters.
        """

def flags() -> dict[str, list[dict[str, Any]]]:
    """By struct, the arguments of each `Flag` that the router declares."""

def init_logging(json: bool, level: str | None) -> None: ...
def log(level: int, logger: str, message: str) -> None: ...
