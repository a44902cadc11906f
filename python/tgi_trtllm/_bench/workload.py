"""What a benchmark asks of the server."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tgi_trtllm._errors import UserError

# After a space, each is one token in the usual tokenizers.
_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point home
    water room mother area money story fact month lot right study book eye job word business issue
    side kind head house service friend father power hour game line end member law car city name
    team minute idea body back parent face level office door health person art war history party
    result change morning reason girl moment air teacher force food music market sense plan college
    interest death course land field role effort rate heart show leader light voice wife police mind
    price report son view town road arm value action model season tax paper space ground form event
    matter center table court oil cost figure street image phone data
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    input_tokens: int = 128
    output_tokens: int = 128
    concurrency: int = 1
    """The most conversations in progress. Without a rate, each that ends is replaced at once."""
    requests: int | None = None
    """By default, four conversations for each of `concurrency`."""
    chat: bool = False
    temperature: float = 0.0
    top_p: float | None = None
    vocab_size: int = 32000
    """Token ids in prompts stay below this."""
    seed: int | None = None
    """By default, prompts are new in each run, so that none is in the server's prefix cache."""
    turns: int = 1
    """Requests in a conversation. Each repeats the last, and adds an answer and `input_tokens`."""
    system_tokens: int = 0
    """Tokens that every conversation opens with."""
    pause: float = 0.0
    """The mean of the seconds between an answer and the next turn."""
    request_rate: float | None = None
    """Requests in a second, on average. Conversations then start as a Poisson process."""
    max_first_token_ms: float | None = None
    max_per_token_ms: float | None = None
    """A request that keeps both limits counts as goodput."""

    @property
    def total_requests(self) -> int:
        return self.requests or 4 * self.concurrency * self.turns

    @property
    def conversations(self) -> int:
        return -(-self.total_requests // self.turns)

    @property
    def total_input_tokens(self) -> int:
        return sum(self.prompt_tokens(n % self.turns) for n in range(self.total_requests))

    @property
    def shares_prefixes(self) -> bool:
        return self.turns > 1 or self.system_tokens > 0

    def prompt_tokens(self, turn: int) -> int:
        history = turn * (self.input_tokens + self.output_tokens)
        return self.system_tokens + history + self.input_tokens

    def body(self, model: str, items: list[Any]) -> dict[str, Any]:
        """`items` are token ids, or a chat's messages."""
        return {
            "model": model,
            "messages" if self.chat else "prompt": items,
            "max_tokens": self.output_tokens,
            "ignore_eos": True,
            "temperature": self.temperature,
            **({} if self.top_p is None else {"top_p": self.top_p}),
        }

    def prompts(self, template_tokens: int) -> Iterator[list[int] | str]:
        """All different. A chat's words fill what the template leaves of `input_tokens`."""
        source = random.Random(self.seed)
        length = self.input_tokens - template_tokens
        if length < 1:
            raise UserError(
                f"The chat template alone takes {template_tokens} tokens. Raise --input-tokens."
            )
        symbols = len(_WORDS if self.chat else self._ids)
        return self._distinct(lambda: self.text(source, length), symbols, length)

    def text(self, source: random.Random, length: int) -> list[int] | str:
        if self.chat:
            return chat_prompt(source.choices(_WORDS, k=length))
        return source.choices(self._ids, k=length)

    @property
    def _ids(self) -> range:
        # Special tokens and single bytes are at the start of most vocabularies.
        return range(min(1000, self.vocab_size // 4), self.vocab_size)

    def _distinct(
        self, sample: Callable[[], list[int] | str], symbols: int, length: int
    ) -> Iterator[list[int] | str]:
        if symbols ** min(length, 64) < self.total_requests:
            raise UserError(
                f"There are not {self.total_requests} different prompts of this length. "
                "Raise --input-tokens."
            )
        seen: set[int] = set()
        while len(seen) < self.total_requests:
            prompt = sample()
            if (key := hash(tuple(prompt))) not in seen:
                seen.add(key)
                yield prompt


def chat_prompt(words: list[str]) -> str:
    """Opens with a fixed word, because a word without a space before it may be several tokens."""
    return " ".join(["Continue:", *words])
