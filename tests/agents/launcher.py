"""The real command, with a backend that answers from `script.json` and records its prompts."""

import json
from pathlib import Path

from tokenizers import Tokenizer

from tgi_trtllm._backends.link import Link
from tgi_trtllm._backends.synthetic import backend
from tgi_trtllm._cli import main
from tgi_trtllm._contract import Capabilities, Limits, Request, Step, Token, Update
from tgi_trtllm._llguidance import Grammars

CONTEXT = 1 << 17


def scripted_backend(port, model, options):
    tokenizer = Tokenizer.from_str(port.tokenizer_json)
    limits = Limits(CONTEXT - 1, CONTEXT, 8, tokenizer.get_vocab_size())
    grammars = Grammars(port.tokenizer_json, port.eos_token_ids, limits.vocab_size)
    with Link(port, limits, Capabilities({"sampling"}), grammars.check) as link:
        while (commands := link.receive(wait=True)) is not None:
            requests = [command for command in commands if isinstance(command, Request)]
            link.send(Step(updates=[answer(request, tokenizer) for request in requests]))


def answer(request, tokenizer):
    prompt = tokenizer.decode(list(request.prompt), skip_special_tokens=False)
    with Path("prompts.jsonl").open("a") as prompts:
        print(json.dumps({"text": prompt, "ids": list(request.prompt)}), file=prompts)
    script = Path("script.json")
    text, *later = json.loads(script.read_text())
    script.write_text(json.dumps(later or [text]))
    ids = [*tokenizer.encode(text, add_special_tokens=False).ids, request.stop_token_ids[0]]
    return Update(request.id, [Token(id, None) for id in ids], end="stop_token")


if __name__ == "__main__":
    backend.run = scripted_backend
    main()
