"""Turns a worker's output into each sequence's new tokens and updates."""

from collections.abc import Callable
from math import isfinite

from tgi_trtllm._contract import End, Step, Token, Update
from tgi_trtllm._embedded.scheduling.schedule import Schedule
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.step import PromptScores, StepOutput, TopLogprobs

_NOT_FINITE = (
    "the model's logits are not finite numbers; if it runs in float16, try --dtype bfloat16"
)


def deliver(
    schedule: Schedule, output: StepOutput, step: Step, advance_grammar: Callable[[Sequence], None]
) -> list[Sequence]:
    """Adds the output to `step`, and returns the sequences that ended.

    A sequence without a slot was cancelled, preempted or finished while this step ran.
    """
    for scores in output.prompt_scores:
        _record_scores(schedule.chunks[scores.chunk].sequence, scores)
    tokens, logprobs = output.tokens.tolist(), output.logprobs.tolist()
    tops = dict(zip(output.top[0], _pairs(output.top[1]), strict=True)) if output.top else {}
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
        elif sequence.constrained:
            advance_grammar(sequence)

    each, accepted = 1 + schedule.drafts, output.accepted.tolist()
    for index, sequence in enumerate(schedule.speculating):
        if sequence.slot != NO_SLOT:
            sequence.in_flight -= each
            add_update(sequence, index * each, 1 + accepted[index], schedule.drafts)

    for entry, sequence in enumerate(schedule.sampling, len(schedule.speculating) * each):
        if sequence.slot == NO_SLOT:
            continue
        sequence.in_flight -= 1
        token, logprob = tokens[entry], logprobs[entry]
        ends = token in sequence.stops or len(sequence.tokens) + 1 >= sequence.limit
        needs_update = ends or sequence.prefill or sequence.constrained or entry in tops
        if needs_update or not isfinite(logprob):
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


def _pairs(top: TopLogprobs) -> list[list[tuple[int, float]]]:
    rows = zip(top.ids.tolist(), top.logprobs.tolist(), strict=True)
    return [list(zip(ids, logprobs, strict=True)) for ids, logprobs in rows]


def _record_scores(sequence: Sequence, scores: PromptScores) -> None:
    if sequence.prefill is not None:
        ids = sequence.tokens[scores.start + 1 : scores.start + 1 + len(scores.logprobs)]
        scored = map(Token, ids, scores.logprobs.tolist(), _pairs(scores.top))
        # After a preemption, the prompt is scored again from its start.
        sequence.prefill.logprobs[scores.start :] = scored
