"""Takes every path once before the first request, so that none of them compiles or loads later."""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._contract import Image, Request, Sampling
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.worker.batch import ATTENTION_SIZES, SHORT_CHUNK
from tgi_trtllm._errors import UserError

_EVERY_OPTION = Sampling(temperature=1.0, top_k=50, top_p=0.9, typical_p=0.9, presence_penalty=0.1)


class _Anything:
    def __init__(self, vocab_size: int) -> None:
        self._mask = np.full(-(-vocab_size // 32), -1, dtype=np.int32)

    def mask(self) -> NDArray[np.int32]:
        return self._mask

    def accept(self, token: int) -> None:
        pass


def warm_up(engine: Engine) -> None:
    _take_every_path(engine)
    if engine.config.device.type == "cuda":
        _show_an_image(engine)
    engine.forget_step_times()


def _take_every_path(engine: Engine) -> None:
    limits, config = engine.limits, engine.config
    # The bridge counts requests up from 1.
    ids = count(-1, -1)

    def add(length: int, *, every_option: bool = False) -> None:
        length = max(min(length, limits.max_total_tokens - 3), 1)
        prompt = [(7 * position) % limits.vocab_size for position in range(length)]
        new_tokens = min(3, limits.max_total_tokens - length)
        request = Request(
            next(ids),
            prompt,
            new_tokens,
            sampling=_EVERY_OPTION if every_option else Sampling(),
            logit_bias=[(0, 1.0)] * every_option,
            top_n=5 * every_option,
            prompt_logprobs=every_option,
            reuse_prefix=False,
        )
        engine.add(request, _Anything(limits.vocab_size) if every_option else None)

    if config.device.type != "cuda":
        add(4)
        _drain(engine)
        return
    # The largest step comes first, so that later ones fit into the memory that it took.
    for _ in range(config.slots):
        add(config.max_batched_tokens // config.slots)
    _drain(engine)
    # Many decode tiles take another kernel, and few slots reach that only with short chunks.
    if config.slots < max(ATTENTION_SIZES):
        for _ in range(config.slots):
            add(SHORT_CHUNK)
        _drain(engine)
    kernel_sizes = engine.worker.capacity.kernel_sizes
    for length in (config.max_batched_tokens + 64, 3, *kernel_sizes):
        add(length)
        _drain(engine)
    # One batch for each kernel, and beside it a sequence that joins late, with every option.
    for size in kernel_sizes:
        for index in range(min(size + 1, config.slots)):
            add(200 if index == 1 else 8, every_option=index == 1)
        _drain(engine)


def _show_an_image(engine: Engine) -> None:
    if (support := engine.worker.capacity.images) is None:
        return
    inputs, tokens = support.example
    if tokens <= min(engine.limits.max_input_tokens, engine.config.max_batched_tokens):
        images = [Image(b"warm-up", 0, tokens, inputs)]
        engine.add(Request(-1, [support.token_id] * tokens, 1, images=images, reuse_prefix=False))
        _drain(engine)


def _drain(engine: Engine) -> None:
    while engine.busy:
        for update in engine.step().updates:
            if update.end == "failed":
                raise UserError(f"The model failed its first request: {update.error}.")
