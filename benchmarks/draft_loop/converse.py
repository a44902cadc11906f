"""Has the model answer the training prompts, and adds the conversations to a file of rows."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from prompts import training_prompts
from transformers import AutoTokenizer

from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import BackendOptions, ModelOptions


def converse(model_id, rows, count, answer_tokens):
    model = resolve_checkpoint(ModelOptions(model_id), weights=True, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_folder)
    engine = Engine.load(model.folder, BackendOptions(max_batch_size=96))
    turns = [{"role": "user", "content": prompt} for prompt in training_prompts()[:count]]
    earlier = rows.read_text().splitlines() if rows.exists() else []
    answered = [json.loads(line)["messages"][0] for line in earlier]
    for id, turn in enumerate(turns):
        if turn in answered:
            continue
        text = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        sampling, stops = Sampling(temperature=0.5, seed=id), [tokenizer.eos_token_id]
        engine.add(Request(id, prompt, answer_tokens, stop_token_ids=stops, sampling=sampling))

    answers = defaultdict(list)
    with rows.open("a", buffering=1) as file:
        while engine.busy:
            for update in engine.step().as_updates():
                answers[update.id] += [token.id for token in update.tokens]
                if update.end:
                    text = tokenizer.decode(answers.pop(update.id), skip_special_tokens=True)
                    messages = [turns[update.id], {"role": "assistant", "content": text}]
                    print(json.dumps({"messages": messages}), file=file)
    engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_id")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--count", type=int, help="default: every training prompt")
    parser.add_argument("--answer-tokens", type=int, default=80)
    converse(**vars(parser.parse_args()))
