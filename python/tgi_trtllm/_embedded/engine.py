"""The engine's loop body: schedule a step, run it, deliver its tokens."""

import time
from collections import abc
from pathlib import Path
from typing import Any

import torch

from tgi_trtllm._contract import Limits, Request, Stats, Step, Update
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.config import EngineConfig, resolve
from tgi_trtllm._embedded.scheduling.backoff import Backoff
from tgi_trtllm._embedded.scheduling.constraints import Constraint, Constraints
from tgi_trtllm._embedded.scheduling.outputs import deliver
from tgi_trtllm._embedded.scheduling.scheduler import Scheduler
from tgi_trtllm._embedded.scheduling.sequence import Sequence
from tgi_trtllm._embedded.worker import memory
from tgi_trtllm._embedded.worker.loading import load_drafter, load_kernels, load_model
from tgi_trtllm._embedded.worker.outputs import Results
from tgi_trtllm._embedded.worker.worker import CaptureCallback, Worker
from tgi_trtllm._errors import UserError
from tgi_trtllm._llguidance import Grammars
from tgi_trtllm._model.files import read_json
from tgi_trtllm._options import BackendOptions


class Engine:
    """One thread loads it and calls it. Only `grammars` may be used by others."""

    @staticmethod
    def load(
        folder: Path,
        options: BackendOptions,
        tokenizer_json: str = "",
        eos_token_ids: abc.Sequence[int] = (),
    ) -> "Engine":
        config = read_json(folder / "config.json")
        return Engine(folder, config, resolve(options, config), tokenizer_json, eos_token_ids)

    @torch.inference_mode()
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        settings: EngineConfig,
        tokenizer_json: str = "",
        eos_token_ids: abc.Sequence[int] = (),
    ) -> None:
        self.settings = settings
        if settings.device.type == "cuda":
            torch.cuda.set_device(settings.device)
        kernels = load_kernels(settings)
        model = load_model(folder, config, kernels, settings)
        drafter = load_drafter(model, kernels, settings)
        layers = [*model.attention, *(drafter.attention if drafter else ())]
        capacity = memory.plan_capacity(model, layers, settings)
        self.limits = _limits(settings, capacity.max_length, model.vocab_size)
        memory.allocate(layers, capacity, settings)
        self.grammars = Grammars(tokenizer_json, eos_token_ids, model.vocab_size)
        self._scheduler = Scheduler(capacity)
        self._worker = Worker(model, drafter, kernels, capacity, settings)
        self._constraints = Constraints()
        self._backoff = Backoff(settings.drafts) if drafter else None
        self._in_flight: Results | None = None
        self._last_delivery = 0.0
        self._prefill_steps = self._decode_steps = 0

    @property
    def busy(self) -> bool:
        scheduler = self._scheduler
        return bool(
            scheduler.running or scheduler.waiting or self._in_flight or self._constraints.busy
        )

    @property
    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Stats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            kv_tokens_used=(pool.size - pool.free) * PAGE_SIZE,
            kv_tokens_total=pool.size * PAGE_SIZE,
            preemptions=scheduler.preemptions,
            prefill_steps=self._prefill_steps,
            decode_steps=self._decode_steps,
        )

    def add(
        self,
        request: Request,
        constraint: Constraint | None = None,
        sink: CaptureCallback | None = None,
    ) -> None:
        """The request fits `limits`. A `constraint` takes the place of its grammar, and a `sink`
        gets the states of `settings.taps` for every prompt token, so no prefix is reused."""
        grammar = request.grammar
        reuses = request.reuse_prefix and self.settings.options.prefix_caching and sink is None
        sequence = Sequence(request, reuses=reuses, constrained=bool(constraint or grammar))
        if sink is not None:
            self._worker.sinks[request.id] = sink
        if constraint is not None:
            self._constraints.add(sequence, lambda: constraint)
        elif grammar is not None:
            self._constraints.add(sequence, lambda: self.grammars.start(grammar))
        else:
            self._scheduler.add(sequence)

    def cancel(self, id: int) -> None:
        """Forgets a request, if it is still there. It gets no further update."""
        self._scheduler.remove(id)
        self._constraints.remove(id)
        self._worker.sinks.pop(id, None)

    @torch.inference_mode()
    def step(self) -> Step:
        """With overlap, this queues one step and returns the tokens of the one before.

        The forward pass needs nothing from the host, so it is queued first. While it runs, the
        host reads the last tokens and works out grammars' masks, in time for the draw.
        """
        step, started = Step(), time.perf_counter()
        drafts = self._backoff.drafts(len(self._scheduler.running)) if self._backoff else 0
        plan = self._scheduler.schedule(drafts)
        launched = self._worker.launch(plan) if plan.rows else None
        if self._in_flight is None:
            self._last_delivery = started
        idle = launched is None and self._in_flight is None
        self._deliver(step)
        self._poll_grammars(step, idle=idle)
        if launched is not None:
            self._in_flight = self._worker.draw(launched, self._constraints.masks)
            if not self.settings.overlap:
                self._deliver(step)
        return step

    def close(self) -> None:
        self._constraints.close()

    def _deliver(self, step: Step) -> None:
        results, self._in_flight = self._in_flight, None
        if results is None:
            return
        results.event.wait()
        self._account(results)
        for sequence in deliver(results, step, self._constraints.advance):
            self.cancel(sequence.id)

    def _account(self, results: Results) -> None:
        previous, self._last_delivery = self._last_delivery, time.perf_counter()
        self._prefill_steps += results.read_prompts
        self._decode_steps += not results.read_prompts
        sequences = len(results.speculating) + len(results.plain)
        if self._backoff and sequences:
            accepted = None if results.accepted is None else int(results.accepted.sum())
            seconds = None if results.read_prompts else self._last_delivery - previous
            self._backoff.observe(sequences, accepted, seconds)

    def _poll_grammars(self, step: Step, *, idle: bool) -> None:
        if not self._constraints.busy:
            return
        compiled, failed = self._constraints.poll(idle=idle)
        for sequence in compiled:
            self._scheduler.add(sequence)
        for id, error in failed:
            self.cancel(id)
            step.updates.append(Update(id, end="failed", error=error))


def _limits(settings: EngineConfig, max_length: int, vocab_size: int) -> Limits:
    max_input = settings.options.max_input_tokens or max_length - 1
    if max_input >= max_length:
        raise UserError(
            f"--max-input-tokens is {max_input}, but a sequence can have {max_length} tokens in "
            f"all. Use {max_length - 1} or less."
        )
    return Limits(max_input, max_length, settings.slots, vocab_size)
