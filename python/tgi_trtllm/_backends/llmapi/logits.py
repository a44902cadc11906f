"""Our logits processor. It is pickled to the library's worker, and runs there on every rank."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import inf, log
from typing import TYPE_CHECKING, Any

from tgi_trtllm._backends.llmapi.resumed_grammar import ResumedGrammar
from tgi_trtllm._contract import Request, Sampling

if TYPE_CHECKING:
    from torch import Tensor

_EXTREME = 1e30


def has_penalties(sampling: Sampling) -> bool:
    return (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty) != (
        1,
        0,
        0,
    )


def is_typical(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and sampling.typical_p < 1


class LogitsProcessor:
    """Applies a request's bias, penalties, bans, grammar and typical-p. It never awaits the GPU.

    The C++ sampler keeps token counts by position in the batch, so under load it penalises a
    request for another's tokens. Penalties, bad words and a grammar need the overlap scheduler off:
    with it, the library passes the tokens without the newest one.
    """

    def __init__(
        self,
        request: Request,
        bias: Mapping[int, float],
        max_tokens: int,
        grammar: ResumedGrammar | None = None,
    ) -> None:
        self._sampling, self._bias, self._grammar = request.sampling, bias, grammar
        self._prompt_length, self._max_tokens = len(request.prompt), max_tokens
        self._allowed = list(request.allowed_token_ids)
        self._endings = defaultdict[tuple[int, ...], list[int]](list)
        """The last tokens of the bad words, by the tokens before."""
        for *start, last in request.bad_words:
            self._endings[tuple(start)].append(last)
        self._start_lengths = {len(start) for start in self._endings}
        self._counts: Counter[int] = Counter()
        self._places: dict[int, int] = {}
        """Each edited token's column in `_ids` and `_edits`."""
        self._read = 0

    def __call__(
        self, _id: int, logits: "Tensor", token_ids: list[list[int]], _stream: Any, _client: Any
    ) -> None:
        tokens, row = token_ids[0], logits.view(-1)
        new = tokens[self._read :] if self._read else []
        if not self._read:
            self._start(tokens, row)
        elif has_penalties(self._sampling):
            for token in new:
                self._count(token)
        self._read = len(tokens)

        ids = self._ids[: len(self._places)]
        bias, repetition, penalty = self._edits[:, : len(self._places)]
        values = row[ids] + bias
        values = (values * repetition).where(values < 0, values / repetition)
        row[ids] = values.sub_(penalty).clamp_(-_EXTREME, _EXTREME).to(row.dtype)
        self._ban(tokens, row)
        if self._grammar:
            _keep_grammatical(row, self._grammar, new)
        if is_typical(self._sampling):
            _keep_typical(row, self._sampling)

    def _start(self, tokens: list[int], row: "Tensor") -> None:
        repetition = self._sampling.repetition_penalty
        size = len(row)  # The library gives an image's tokens an id past the vocabulary.
        self._counts.update(token for token in tokens[self._prompt_length :] if token < size)
        seen = {token for token in tokens if token < size} if repetition != 1 else set()
        edited = [*seen.union(self._counts, self._bias)]
        self._places = {token: place for place, token in enumerate(edited)}
        # A token that is added later has been seen, and has no bias.
        spare = min(self._max_tokens, size)
        edits = [
            [self._bias.get(token, 0.0) for token in edited] + [0.0] * spare,
            [repetition if token in seen else 1.0 for token in edited] + [repetition] * spare,
            [self._penalty(token) for token in edited] + [0.0] * spare,
        ]
        self._ids, self._edits = _upload(edited + [0] * spare, row), _upload(edits, row)
        self._allowed_ids = _upload(self._allowed, row)

    def _ban(self, tokens: list[int], row: "Tensor") -> None:
        for length in self._start_lengths:
            start = len(tokens) - length
            if start >= self._prompt_length and (ids := self._endings.get(tuple(tokens[start:]))):
                row.index_fill_(0, _upload(ids, row), -_EXTREME)
        if self._allowed:
            kept = row[self._allowed_ids]
            row.fill_(-inf)[self._allowed_ids] = kept

    def _count(self, token: int) -> None:
        """A fill takes its value as an argument of the kernel, so nothing is copied."""
        self._counts[token] += 1
        if token not in self._places:
            self._places[token] = place = len(self._places)
            self._ids[place].fill_(token)
        place = self._places[token]
        if token in self._bias:
            self._edits[1, place].fill_(self._sampling.repetition_penalty)
        if self._sampling.frequency_penalty or self._sampling.presence_penalty:
            self._edits[2, place].fill_(self._penalty(token))

    def _penalty(self, token: int) -> float:
        count, sampling = self._counts[token], self._sampling
        return count and sampling.presence_penalty + count * sampling.frequency_penalty


def _upload(values: list[Any], beside: "Tensor") -> "Tensor":
    import torch

    dtype = torch.float32 if values and isinstance(values[0], list) else torch.int64
    return torch.tensor(values, dtype=dtype).to(beside.device, non_blocking=True)


def _keep_grammatical(row: "Tensor", grammar: ResumedGrammar, new_tokens: list[int]) -> None:
    import torch

    grammar.accept(new_tokens)
    if (forbidden := grammar.forbidden(len(row))) is not None:
        row.masked_fill_(torch.from_numpy(forbidden).to(row.device, non_blocking=True), -inf)


def _keep_typical(row: "Tensor", sampling: Sampling) -> None:
    """Typical-p comes after top-k, top-p and min-p, so this applies all four."""
    scores = (row.float() - row.max()) / sampling.temperature
    if 0 < sampling.top_k < len(row):
        scores.masked_fill_(scores < scores.topk(sampling.top_k).values[-1], -inf)
    if sampling.top_p < 1:
        _keep_mass(scores, -scores, sampling.top_p)
    if sampling.min_p:
        scores.masked_fill_(scores < log(sampling.min_p), -inf)
    mean = (scores.softmax(0) * scores).nansum()
    _keep_mass(scores, (scores - mean).abs(), sampling.typical_p)
    row.masked_fill_(scores == -inf, -inf)


def _keep_mass(scores: "Tensor", ranks: "Tensor", share: float) -> None:
    """Keeps the fewest tokens of the lowest ranks that hold this share of the probability."""
    ranked, order = ranks.sort()
    last = (scores.softmax(0)[order].cumsum(0) < share).sum(0, keepdim=True)
    scores.masked_fill_(ranks > ranked[last.clamp_(max=len(ranks) - 1)], -inf)
