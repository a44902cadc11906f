"""A request while the engine has it."""

import time
from array import array
from itertools import count

from tgi_trtllm._contract import Prefill, Request
from tgi_trtllm._embedded.cache.manager import Allocation
from tgi_trtllm._embedded.scheduling.images import PlacedImage

NO_SLOT = -1
_arrivals = count()


class Sequence:
    """With overlapped scheduling the host is one step behind the device, so a running sequence
    is between `len(tokens)` and `len(tokens) + in_flight` tokens long."""

    __slots__ = (
        "allocation",
        "arrived",
        "captures",
        "constrained",
        "encoded_images",
        "id",
        "images",
        "in_flight",
        "limit",
        "num_computed",
        "paused",
        "prefill",
        "prefill_end",
        "rank",
        "request",
        "slot",
        "stops",
        "tokens",
    )

    def __init__(
        self,
        request: Request,
        *,
        reuses: bool,
        constrained: bool = False,
        captures: bool = False,
        images: list[PlacedImage] | None = None,
    ) -> None:
        self.request = request
        self.id = request.id
        self.rank = request.priority, next(_arrivals)
        """Lower is admitted sooner and preempted later."""
        self.tokens = array("i", request.prompt)
        self.limit = len(self.tokens) + request.max_new_tokens
        self.stops = frozenset(request.stop_token_ids)
        self.arrived = time.monotonic()
        self.prefill: Prefill | None = Prefill()
        """Sent with the first token, and None from then on."""
        self.captures = captures
        self.images = images or []
        self.encoded_images = 0
        """How many of them a chunk has reached or passed, so that the tower is done with them."""

        self.constrained = constrained
        """Whether it has a grammar. Then it cannot speculate: each mask depends on the token
        before, and only the host can work it out."""
        self.paused = False
        """Sits out until its grammar's mask is ready."""

        self.slot = NO_SLOT
        self.allocation = Allocation(self.tokens, reuses, request.cache_namespace, request.adapter)
        self.num_computed = 0
        """Tokens that hit the prefix cache or have been scheduled for prefill."""
        self.prefill_end = 0
        """Where decoding starts: past the prompt after a preemption."""
        self.in_flight = 0
        """The most tokens that steps on the device may add."""

    @property
    def scores_prompt(self) -> bool:
        return self.prefill is not None and self.request.prompt_logprobs

    @property
    def prefill_left(self) -> int:
        return self.prefill_end - self.num_computed

    @property
    def least_chunk(self) -> int:
        """One token, unless prefill has come to an image that cannot be cut."""
        return self.allocation.uncut(self.num_computed + 1)[1] - self.num_computed

    @property
    def committed(self) -> int:
        """The position before which no later step has a query."""
        if self.num_computed < self.prefill_end:
            return self.num_computed
        # The newest token has been sampled but not computed.
        return len(self.tokens) - 1
