"""The engine's loop body: schedule a step, run it, deliver its tokens."""

import time
from collections import abc
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tgi_trtllm._contract import Adapter, Limits, Request, Stats, Step, Update
from tgi_trtllm._embedded.adapters import AdapterRegistry
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.config import EngineConfig, resolve
from tgi_trtllm._embedded.scheduling.backoff import Backoff
from tgi_trtllm._embedded.scheduling.constraints import Constraint, Constraints
from tgi_trtllm._embedded.scheduling.images import ImageMismatch, place_images
from tgi_trtllm._embedded.scheduling.outputs import deliver
from tgi_trtllm._embedded.scheduling.schedule import Schedule
from tgi_trtllm._embedded.scheduling.scheduler import Scheduler
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.step import Capacity, StepOutput, StepRunner
from tgi_trtllm._embedded.worker.memory import explaining_out_of_memory
from tgi_trtllm._embedded.worker.ranks.leader import start_worker
from tgi_trtllm._errors import UserError
from tgi_trtllm._llguidance import Grammars
from tgi_trtllm._model.files import read_json
from tgi_trtllm._options import BackendOptions

CaptureCallback = abc.Callable[[Tensor], None]
"""Takes a prompt's auxiliary hidden states in host memory: [tokens, layers, hidden size]."""
_TRANSFER_POLL_SECONDS = 0.0005


class Engine:
    """One thread loads it and calls it. Others may use `grammars`, and load and unload adapters."""

    @staticmethod
    def load(
        folder: Path,
        options: BackendOptions,
        tokenizer_json: str = "",
        eos_token_ids: abc.Sequence[int] = (),
        **overrides: Any,
    ) -> "Engine":
        """`overrides` are fields of `EngineConfig`."""
        config = replace(resolve(options, read_json(folder / "config.json")), **overrides)
        with explaining_out_of_memory(folder, config), ExitStack() as undo:
            worker = undo.enter_context(closing(start_worker(folder, config)))
            engine = Engine(worker, config, tokenizer_json, eos_token_ids)
            undo.pop_all()
        return engine

    def __init__(
        self,
        worker: StepRunner,
        config: EngineConfig,
        tokenizer_json: str = "",
        eos_token_ids: abc.Sequence[int] = (),
    ) -> None:
        self.worker, self.config = worker, config
        self.limits = _limits(config, worker.capacity)
        self.grammars = Grammars(tokenizer_json, eos_token_ids, self.limits.vocab_size)
        self._scheduler = Scheduler(worker.capacity)
        self._constraints = Constraints()
        self._adapters = AdapterRegistry(worker)
        self._refused: list[Update] = []
        self._captures: dict[int, CaptureCallback] = {}
        self._draft_schedule = cycle(config.draft_schedule)
        self._backoff = Backoff(config.drafts)
        self._in_flight: Schedule | None = None
        self._last_delivery = 0.0
        self._prefill_steps = self._decode_steps = 0

    @property
    def busy(self) -> bool:
        scheduler = self._scheduler
        has_work = scheduler.running or scheduler.waiting or self._in_flight
        return bool(has_work or self._refused or self._constraints.busy)

    @property
    def stats(self) -> Stats:
        scheduler, cache = self._scheduler, self._scheduler.cache
        stats = Stats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            kv_tokens_used=cache.tokens_in(cache.pool.size - cache.pool.free),
            kv_tokens_total=cache.tokens_in(cache.pool.size),
            preemptions=scheduler.preemptions,
            prefill_steps=self._prefill_steps,
            decode_steps=self._decode_steps,
            kv_block_size=PAGE_SIZE,
        )
        if host := cache.host:
            stats.host_tokens_used = cache.tokens_in(len(host.entries["page"]))
            stats.host_tokens_total = cache.tokens_in(host.sizes["page"])
            stats.host_tokens_restored = cache.tokens_in(host.restored_pages)
        return stats

    def add(
        self,
        request: Request,
        constraint: Constraint | None = None,
        capture: CaptureCallback | None = None,
    ) -> None:
        """The request fits `limits`. A `constraint` takes the place of its grammar. `capture` gets
        the states of `config.aux_layers` for every prompt token, so no prefix is reused."""
        try:
            images = place_images(request, self.worker.capacity)
        except ImageMismatch as error:
            self._refused.append(Update(request.id, end="failed", error=str(error)))
            return
        if not self._adapters.hold(request):
            self._refused.append(
                Update(request.id, end="failed", error="its adapter is not loaded")
            )
            return
        grammar, captures = request.grammar, capture is not None
        sequence = Sequence(
            request,
            reuses=request.reuse_prefix and self.config.prefix_caching and not captures,
            constrained=bool(constraint or grammar),
            captures=captures,
            images=images,
        )
        if capture is not None:
            self._captures[request.id] = capture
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
        self._captures.pop(id, None)
        self._adapters.release(id)
        if self._refused:
            self._refused = [update for update in self._refused if update.id != id]

    def load_adapter(self, adapter: Adapter) -> None:
        """Raises `UserError` if it cannot be applied exactly."""
        self._adapters.load(adapter)

    def unload_adapter(self, id: int) -> None:
        """Requests that have been added still finish on it."""
        self._adapters.unload(id)

    def step(self) -> Step:
        """With overlap, this queues one step and returns the tokens of the one before.

        The forward pass needs nothing from the host, so it is queued first. While it runs, the
        host reads the last tokens and works out grammars' masks, in time for sampling.
        """
        step, started = Step(updates=self._refused), time.perf_counter()
        self._refused = []
        if (host := self._scheduler.cache.host) and host.is_copying:
            host.finish(self.worker.finished_transfer())
        schedule = self._scheduler.schedule(self._drafts())
        has_work = schedule.tokens > 0
        if not schedule.is_empty:
            self.worker.forward(schedule.step_input())
        if self._in_flight is None:
            self._last_delivery = started
        idle = not has_work and self._in_flight is None
        if idle and host and host.is_copying:
            time.sleep(_TRANSFER_POLL_SECONDS)
        self._deliver(step)
        self._poll_grammars(step, idle=idle)
        if has_work:
            self.worker.sample(schedule.sample_input(self._constraints.masks))
            self._in_flight = schedule
            if not self.config.overlap:
                self._deliver(step)
        return step

    def forget_step_times(self) -> None:
        """Steps that compiled kernels say nothing about whether speculation pays."""
        self._backoff = Backoff(self.config.drafts)

    def close(self) -> None:
        self.worker.close()
        self._constraints.close()

    def _drafts(self) -> int:
        if self.config.draft_schedule:
            return self.config.drafts * next(self._draft_schedule)
        return self.config.drafts and self._backoff.drafts(len(self._scheduler.running))

    def _deliver(self, step: Step) -> None:
        schedule, self._in_flight = self._in_flight, None
        if schedule is None:
            return
        output = self.worker.collect()
        self._account(schedule, output)
        if output.failed_images:
            self._fail(step, self._scheduler.spoiled(schedule, output.failed_images))
        for index, states in output.hidden_states.items():
            if (sequence := schedule.chunks[index].sequence).slot != NO_SLOT:
                self._captures.pop(sequence.id)(torch.from_numpy(states).view(self.config.dtype))
        for sequence in deliver(schedule, output, step, self._constraints.advance):
            self.cancel(sequence.id)

    def _account(self, schedule: Schedule, output: StepOutput) -> None:
        previous, self._last_delivery = self._last_delivery, time.perf_counter()
        self._prefill_steps += bool(schedule.chunks)
        self._decode_steps += not schedule.chunks
        sequences = len(schedule.speculating) + len(schedule.sampling)
        if self.config.drafts and sequences:
            accepted = int(output.accepted.sum()) if schedule.speculating else None
            seconds = None if schedule.chunks else self._last_delivery - previous
            self._backoff.observe(sequences, accepted, seconds)

    def _poll_grammars(self, step: Step, *, idle: bool) -> None:
        if not self._constraints.busy:
            return
        compiled, failed = self._constraints.poll(idle=idle)
        for sequence in compiled:
            self._scheduler.add(sequence)
        self._fail(step, failed)

    def _fail(self, step: Step, failed: abc.Iterable[tuple[int, str]]) -> None:
        for id, error in failed:
            self.cancel(id)
            step.updates.append(Update(id, end="failed", error=error))


def _limits(config: EngineConfig, capacity: Capacity) -> Limits:
    max_length = capacity.max_length
    max_input = config.max_input_tokens or max_length - 1
    if max_input >= max_length:
        raise UserError(
            f"--max-input-tokens is {max_input}, but a sequence can have {max_length} tokens in "
            f"all. Use {max_length - 1} or less."
        )
    return Limits(max_input, max_length, capacity.slots, capacity.vocab_size)
