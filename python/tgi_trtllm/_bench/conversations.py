"""A workload as conversations: when each starts, its pauses, and its requests' bytes.

The stand-in for each answer is made here too, so that one seed sends every server the same load.
"""

import json
import random
from collections.abc import Iterator
from itertools import islice

from tgi_trtllm._bench.target import Target
from tgi_trtllm._bench.worker import Conversation, Turn
from tgi_trtllm._bench.workload import Workload


def conversations(
    workload: Workload, target: Target, template_tokens: int
) -> Iterator[Conversation]:
    """In the order in which they start. The last is cut short if the turns do not divide."""
    seed = workload.seed
    # Apart from the prompts' own stream, which they would otherwise repeat.
    source = random.Random(None if seed is None else f"conversations {seed}")
    system: list[bytes] = []
    if workload.system_tokens:
        system = [_items("system", workload.text(source, workload.system_tokens))]
    prompts = workload.prompts(template_tokens)
    start = 0.0
    while questions := list(islice(prompts, workload.turns)):
        session = f"{source.getrandbits(64):016x}" if workload.turns > 1 else None
        history, turns = list(system), list[Turn]()
        for index, question in enumerate(questions):
            if index:
                history += [_items("assistant", workload.text(source, workload.output_tokens))]
            history += [_items("user", question)]
            turns.append(
                Turn(
                    pause=source.expovariate(1) * workload.pause if index else 0.0,
                    request=target.encode(workload, history, session),
                    # What a template adds to a later turn is not known.
                    input_tokens=workload.prompt_tokens(index) - index * template_tokens,
                )
            )
        yield Conversation(start if workload.request_rate else None, turns)
        if workload.request_rate:
            start += source.expovariate(workload.request_rate / workload.turns)


def _items(role: str, text: list[int] | str) -> bytes:
    """Items of the request's `prompt` or `messages`."""
    items = [{"role": role, "content": text}] if isinstance(text, str) else text
    return json.dumps(items, separators=(",", ":"))[1:-1].encode()
