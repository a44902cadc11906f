"""A model running behind the router, in this process. No sockets and no signals."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from tgi_trtllm import _native
from tgi_trtllm._backends.record import Backend
from tgi_trtllm._backends.select import check_flags, check_model_kind, choose_backend
from tgi_trtllm._contract import Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.adapters import AdapterSource, resolve_adapters
from tgi_trtllm._model.description import describe
from tgi_trtllm._model.model import Model
from tgi_trtllm._model.resolve import resolve_checkpoint, resolve_draft_model
from tgi_trtllm._options import BackendOptions, ImageOptions, ModelOptions, RuntimeOptions
from tgi_trtllm._options.backend import DEFAULT_LORA_RANK
from tgi_trtllm._trt_engines.locate import holds_engine, resolve_engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RuntimePlan:
    """Every file is on this machine, and nothing is loaded yet."""

    model: Model
    model_options: ModelOptions
    backend: Backend
    options: BackendOptions
    adapters: tuple[AdapterSource, ...]
    images: ImageOptions


def plan(asked: RuntimeOptions, *, loads_adapters: bool = False) -> RuntimePlan:
    """What can be refused without the model's files is refused before they are downloaded.
    `loads_adapters` says that more may come at run time."""
    options, source = asked.backend_options, asked.model
    is_engine = holds_engine(source.model_id, source.revision)
    backend, reason = choose_backend(
        asked, is_engine=is_engine, read_model=lambda: find_model(asked, weights=False)
    )
    logger.info("Using the %s backend for %s, because %s", backend.name, source.model_id, reason)
    check_flags(backend, asked)
    if not is_engine:  # An engine gets fuller checks of its own.
        backend.require_library()

    adapters = resolve_adapters(options.lora_adapters)
    if options.enable_lora and options.max_lora_rank is None and not is_engine:
        ranks = [DEFAULT_LORA_RANK, *(adapter.rank() for adapter in adapters)]
        options = replace(options, max_lora_rank=max(ranks))
    if not loads_adapters:
        targets = (name for name in options.lora_targets if any(a.changes(name) for a in adapters))
        options = replace(options, lora_targets=tuple(targets))
    weights = backend.runs_model and not options.random_weights
    trust = options.trust_remote_code
    model = find_model(asked, weights=weights)
    check_model_kind(backend, model)
    if draft_id := source.draft_model_id:
        draft = resolve_draft_model(draft_id, weights=weights, trust_remote_code=trust)
        options = replace(options, draft_model=draft)
    images = replace(asked.images, max_images=0) if options.language_model_only else asked.images
    return RuntimePlan(backend.prepare(model, options), source, backend, options, adapters, images)


def find_model(asked: RuntimeOptions, *, weights: bool) -> Model:
    source, trust = asked.model, asked.backend_options.trust_remote_code
    engine = resolve_engine(source, trust_remote_code=trust)
    return engine or resolve_checkpoint(source, weights=weights, trust_remote_code=trust)


class Runtime:
    """The router, and the backend on a thread of its own."""

    def __init__(self, plan: RuntimePlan, router_config: Mapping[str, Any] | None = None) -> None:
        """`router_config` holds the keys of `_native.Router` that do not come from the model."""
        trust = plan.options.trust_remote_code
        config = describe(plan.model, plan.model_options, trust_remote_code=trust)
        config |= {"backend": plan.backend.name, "images": asdict(plan.images)}
        if plan.options.enable_lora:
            initial = [asdict(adapter) for adapter in plan.adapters]
            config["adapters"] = {"initial": initial, "max_loras": plan.options.max_loras}
        self.router = _native.Router({**config, **(router_config or {})})
        self._plan = plan
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="backend", daemon=True)

    def start(self) -> Limits:
        """Returns when the backend is loaded and warm."""
        started = time.monotonic()
        logger.info("Loading the %s backend", self._plan.backend.name)
        self._thread.start()
        try:
            limits = Limits(**self.router.wait())
        except RuntimeError as reason:
            if isinstance(self._error, UserError):
                raise self._error from None
            raise UserError(
                f"The {self._plan.backend.name} backend did not start: {reason}"
            ) from self._error
        logger.info(
            "Loaded in %.1f s: up to %d input tokens, %d in all, and %d sequences in a batch",
            time.monotonic() - started,
            limits.max_input_tokens,
            limits.max_total_tokens,
            limits.max_batch_size,
        )
        return limits

    def close(self, timeout: float | None = None) -> bool:
        """Stops the backend. False means that it is still busy, most likely loading."""
        self.router.close()
        if self._thread.is_alive():
            self._thread.join(timeout)
        if busy := self._thread.is_alive():
            self._plan.backend.interrupt(self._thread)
        return not busy

    def _run(self) -> None:
        port = self.router.port
        try:
            self._plan.backend.run(port, self._plan.model, self._plan.options)
        except BaseException as error:
            self._error = error
            logger.debug("The backend's traceback:", exc_info=True)
            port.fail(f"{type(error).__name__}: {error}")
        else:
            port.fail("it returned without opening its port")
