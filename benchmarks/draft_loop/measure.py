"""Serves a draft, and n-grams, on the held-out prompts, and counts tokens for each step.

The engine stops speculating where that does not pay, as on a busy CPU, and the steps that it then
skips are not a fair sample. So this has it speculate in every step.
"""

import argparse
from collections import defaultdict

from prompts import HELD_OUT
from transformers import AutoTokenizer

from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._runtime import plan

DRAFT_TOKENS = 3


def answer_all(model_id, draft_model_id, answer_tokens):
    """Greedy answers by prompt, and the tokens that each speculating step delivered."""
    planned = plan(
        RuntimeOptions.of(
            model_id,
            backend="embedded",
            speculate=DRAFT_TOKENS,
            draft_model_id=draft_model_id,
            max_batch_size=len(HELD_OUT),
        )
    )
    tokenizer = AutoTokenizer.from_pretrained(planned.model.tokenizer_folder)
    engine = Engine.load(planned.model.folder, planned.options, draft_schedule=(True,))
    for id, content in enumerate(HELD_OUT):
        turn = {"role": "user", "content": content}
        text = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        engine.add(Request(id, prompt, answer_tokens, stop_token_ids=[tokenizer.eos_token_id]))
    answers, steps = defaultdict(list), []
    while engine.busy:
        for update in engine.step().as_updates():
            answers[update.id] += [token.id for token in update.tokens]
            if update.drafted:
                steps.append(len(update.tokens))
    engine.close()
    return answers, steps


def measure(model_id, draft, answer_tokens):
    answers = []
    for name, draft_model_id in (("EAGLE-3", draft), ("n-gram", None)):
        answered, steps = answer_all(model_id, draft_model_id, answer_tokens)
        answers.append(answered)
        print(
            f"{name}: {sum(steps) / len(steps):.3f} tokens a step, in {len(steps)} steps",
            flush=True,
        )
    same = sum(answers[0][id] == answers[1][id] for id in range(len(HELD_OUT)))
    print(f"{same} of {len(HELD_OUT)} answers are the same under both")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_id")
    parser.add_argument("draft")
    parser.add_argument("--answer-tokens", type=int, default=80)
    measure(**vars(parser.parse_args()))
