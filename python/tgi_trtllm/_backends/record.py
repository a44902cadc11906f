"""All that the rest of the program knows of a backend."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from threading import Thread
from typing import Literal, NamedTuple

from tgi_trtllm import _native
from tgi_trtllm._backends.hidden_states import HiddenStateReader
from tgi_trtllm._gpus import GpuInfo
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendName, BackendOptions

LoadReader = Callable[[Model, BackendOptions, tuple[int, ...], int], HiddenStateReader]
"""Takes the model, the options, the layers to capture, and the model's number of layers."""
FindObstacle = Callable[[BackendOptions, GpuInfo, Callable[[], Model]], str | None]
"""Takes the options, the GPU, and a function that fetches the model without its weights."""


class RankLauncher(NamedTuple):
    """For a backend whose ranks are copies of the whole command, of which one serves."""

    count: Callable[[Model], int]
    run: Callable[[Model, BackendOptions], int | None]
    """The exit status if this process supervised the ranks, or None if it is the one to serve."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Importing a record must be fast: import PyTorch or TensorRT-LLM only inside its hooks."""

    name: BackendName
    devices: tuple[Literal["cpu", "cuda"], ...]
    """Where it can run a model."""
    model_kinds: tuple[Literal["checkpoint", "engine"], ...] = ("checkpoint",)

    supported_flags: Collection[str]
    """Field names. Any other of `BACKEND_FLAGS` is refused, unless it is in `ignored_flags`."""
    ignored_flags: Collection[str] = ()
    """Flags that cannot change its answers, and are accepted with a line in the log."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """What to do in place of a refused flag, where there is better advice than another backend."""

    require_library: Callable[[], object] = lambda: None
    """Raises if its library is missing. It is called before a checkpoint is downloaded."""
    obstacle: FindObstacle = lambda _options, _gpu, _read_model: None
    """Why `auto` should pass it over, if it should."""
    prepare: Callable[[Model, BackendOptions], Model] = lambda model, _options: model
    """Turns the downloaded model into the one that `run` is given."""
    ranks: RankLauncher | None = None
    capture: LoadReader | None = None
    interrupt: Callable[[Thread], None] = lambda _thread: None
    """Ends the processes that `run` started on this thread, when it does not return in time."""

    @property
    def runs_model(self) -> bool:
        """If not, it needs no weights, and its answers are not the model's."""
        return bool(self.devices)

    def run(self, port: _native.Port, model: Model, options: BackendOptions) -> None:
        """Calls `run` in the package's module `backend`, which may be slow to import.

        That function has a thread of its own. It loads the model, opens the port, and returns when
        the router shuts it down. An exception before the port opens is a start-up error, and a
        later one is fatal.
        """
        import_module(f"{__package__}.{self.name}.backend").run(port, model, options)
