"""Turns a step's results into each sequence's new tokens and updates."""

from collections.abc import Callable
from math import isfinite

from tgi_trtllm._contract import End, Step, Token, Update
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.worker.outputs import PromptScores, Results

_NOT_FINITE = (
    "the model's logits are not finite numbers; if it runs in float16, try --dtype bfloat16"
)


def deliver(results: Results, step: Step, went_on: Callable[[Sequence], None]) -> list[Sequence]:
    """Adds the results to `step` and returns the sequences that ended. `went_on` hears of each
    sequence with adjusted logits that did not.

    A sequence without a slot was cancelled, preempted or finished while this step ran.
    """
    for scores in results.prompt_scores:
        _record_scores(scores)
    if results.tokens is None or results.logprobs is None:
        return []
    tokens, logprobs = results.tokens.tolist(), results.logprobs.tolist()
    tops = dict(zip(results.top[0], results.top[1].rows(), strict=True)) if results.top else {}
    ended = []

    def add_update(sequence: Sequence, first: int, count: int, drafted: int) -> None:
        update = Update(sequence.id, prefill=sequence.prefill, drafted=drafted)
        sequence.prefill = None
        for entry in range(first, first + count):
            if not isfinite(logprobs[entry]):
                update.end, update.error = "failed", _NOT_FINITE
                break
            top = tops.get(entry, [])[: sequence.request.top_n]
            update.tokens.append(Token(tokens[entry], logprobs[entry], top))
            sequence.tokens.append(tokens[entry])
            if end := _end(sequence):
                update.end = end
                break
        update.accepted = min(count - 1, len(update.tokens))
        step.updates.append(update)
        if update.end:
            ended.append(sequence)
        elif sequence.adjusted:
            went_on(sequence)

    width = results.width
    accepted = [] if results.accepted is None else results.accepted.tolist()
    for index, sequence in enumerate(results.speculating):
        if sequence.slot != NO_SLOT:
            sequence.in_flight -= width
            add_update(sequence, index * width, 1 + accepted[index], width - 1)

    for entry, sequence in enumerate(results.plain, len(results.speculating) * width):
        if sequence.slot == NO_SLOT:
            continue
        sequence.in_flight -= 1
        token, logprob = tokens[entry], logprobs[entry]
        ends = token in sequence.stops or len(sequence.tokens) + 1 >= sequence.limit
        if ends or sequence.prefill or sequence.adjusted or entry in tops or not isfinite(logprob):
            add_update(sequence, entry, 1, 0)
        else:
            sequence.tokens.append(token)
            step.ids.append(sequence.id)
            step.tokens.append(token)
            step.logprobs.append(logprob)
    return ended


def _end(sequence: Sequence) -> End | None:
    if sequence.tokens[-1] in sequence.stops:
        return "stop_token"
    return "length" if len(sequence.tokens) >= sequence.limit else None


def _record_scores(scores: PromptScores) -> None:
    sequence, start, end = scores.chunk
    if sequence.prefill is not None:
        scored = sequence.tokens[start + 1 : end + 1], scores.logprobs.tolist(), scores.top.rows()
        # After a preemption, the prompt is scored again from its start.
        sequence.prefill.logprobs[start:] = map(Token, *scored)
