"""A request while the engine has it."""

import time
from array import array
from collections.abc import Iterator
from hashlib import blake2b

from tgi_trtllm._contract import Prefill, Request
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE

NO_SLOT = -1


class Sequence:
    """With overlapped scheduling the host is one step behind the device, so a running sequence
    is between `len(tokens)` and `len(tokens) + ahead` tokens long."""

    __slots__ = (
        "_keys",
        "adjusted",
        "arrived",
        "id",
        "in_flight",
        "limit",
        "num_computed",
        "pages",
        "paused",
        "prefill",
        "prefill_end",
        "published",
        "request",
        "reuses",
        "shared",
        "slot",
        "speculates",
        "stops",
        "tokens",
    )

    def __init__(self, request: Request, *, reuses: bool, constrained: bool = False) -> None:
        self.request = request
        self.id = request.id
        self.tokens = array("i", request.prompt)
        self.limit = len(self.tokens) + request.max_new_tokens
        self.stops = frozenset(request.stop_token_ids)
        self.arrived = time.monotonic()
        self.prefill: Prefill | None = Prefill()
        """Sent with the first token, and None from then on."""

        self.reuses = reuses
        """Whether it takes pages from the prefix cache, and leaves its own there."""
        self.speculates = not constrained
        """A grammar's mask depends on the token before, which only the host can work out."""
        self.adjusted = constrained or _changes_logits(request)
        self.paused = False
        """Sits out until its grammar's mask is ready."""

        self.slot = NO_SLOT
        """Its row in the device's tables, while it runs."""
        self.pages: list[int] = []
        self.shared = 0
        """How many of its pages came from the prefix cache."""
        self.published = 0
        """How many of its pages have been offered to the prefix cache."""
        self.num_computed = 0
        """Tokens that were cached or have been scheduled as prompt chunks."""
        self.prefill_end = 0
        """Where reading ends and decoding starts: past the prompt after a preemption."""
        self.in_flight = 0
        self._keys: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def page_keys(self, start: int, end: int) -> Iterator[bytes]:
        """A page's key is a digest of every token up to its end."""
        keys = self._keys
        for page in range(start, end):
            while len(keys) <= page:
                content = self.tokens[len(keys) * PAGE_SIZE : (len(keys) + 1) * PAGE_SIZE].tobytes()
                keys.append(blake2b((keys[-1] if keys else b"") + content, digest_size=20).digest())
            yield keys[page]


def _changes_logits(request: Request) -> bool:
    sampling = request.sampling
    return bool(
        request.logit_bias
        or (request.min_new_tokens and request.stop_token_ids)
        or sampling.repetition_penalty != 1
        or sampling.frequency_penalty
        or sampling.presence_penalty
        or sampling.typical_p < 1
    )
