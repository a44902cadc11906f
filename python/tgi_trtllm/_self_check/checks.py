"""One check for each capability. Each raises `Wrong`, or gives a line for the report."""

import io
import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tgi_trtllm._self_check.reference import Factors, Reference
from tgi_trtllm._self_check.server import Server, Wrong

TOLERANCE = 0.5
"""In logits and log probabilities. On SmolLM2, transformers' own bfloat16 is off by up to 0.3, and
by twice that under these adapters."""
TOTAL_TOKENS = 512
SMALL_CACHE_TOKENS = 2 * TOTAL_TOKENS
_PROMPTS = ("The ferry leaves at", "def add(a, b):", "Once upon a time, in a town by", "1, 2, 3,")
_TOKENS = 16
_HOT = {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}

Edit = Callable[[Tensor, Sequence[int], Sequence[int]], object]
"""Changes a row of logits in place, given the prompt and the answer before it."""


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise Wrong(fault)


def _within(error: float, tolerances: int = 1) -> str:
    _require(error <= tolerances * TOLERANCE, f"off by {error:.3f}")
    return f"off by at most {error:.3f}"


@dataclass(frozen=True)
class Checks:
    server: Server
    reference: Reference

    def of_requests(self) -> dict[str, Callable[[], str]]:
        return {
            "greedy, in one batch": self._greedy,
            "prefix cache and cache_salt": self._prefix_cache,
            "logprobs": partial(self._logprobs, 0),
            "top logprobs": partial(self._logprobs, 5),
            "prompt logprobs": self.prompt_logprobs,
            "penalties": self._penalties,
            "logit_bias": self._logit_bias,
            "allowed_token_ids": self._allowed,
            "bad_words": self._bad_words,
            "min_tokens": self._min_tokens,
            "top_k": partial(self._filter, "top_k", 3),
            "top_p": partial(self._filter, "top_p", 0.3),
            "min_p": partial(self._filter, "min_p", 0.3),
            "typical_p": partial(self._filter, "typical_p", 0.3),
            "seed": self._seed,
            "structured output": self._grammars,
            "priority": self._priority,
            **({"images": self._images} if self.reference.processor else {}),
        }

    def adapters(self, factors: Mapping[str, Factors]) -> str:
        """All at once, with the base model among them."""
        asked = [(name, prompt) for prompt in self._prompts() for name in (*factors, "")]
        answers = self._together([(prompt, {"model": name}) for name, prompt in asked])
        errors, effect = [], 0.0
        for (name, prompt), answer in zip(asked, answers, strict=True):
            with self.reference.adapted(factors.get(name, {})):
                errors.append(self._error(prompt, answer["token_ids"]))
            effect = max(effect, self._error(prompt, answer["token_ids"]))
        verdict = _within(max(errors), tolerances=2)
        _require(effect > 2 * TOLERANCE, "the adapters change this model too little to tell")
        return verdict

    def host_cache(self) -> str:
        """On a server whose GPU holds `SMALL_CACHE_TOKENS`, which the later prompts fill."""
        first, *others = map(self._long_prompt, range(7))
        for prompt in (first, *others):
            self.server.complete(prompt, 1)
        answer = self.server.complete(first, _TOKENS)
        _require(answer["cached"], "a prompt that had left the GPU was computed again")
        return _within(self._error(first, answer["token_ids"]))

    def speculation(self) -> str:
        """The prompts repeat themselves, so that n-grams have something to draft."""
        prompts = [prompt * 4 for prompt in self._prompts()]
        answers = zip(prompts, self._together([(each, {}) for each in prompts]), strict=True)
        verdict = _within(max(self._error(each, got["token_ids"]) for each, got in answers))
        drafted = self.server.count("tgi_draft_tokens_total")
        _require(drafted, "no token was drafted")
        accepted = self.server.count("tgi_draft_accepted_tokens_total")
        return f"{verdict}; {accepted} of {drafted} draft tokens accepted"

    def _prompts(self) -> list[list[int]]:
        return [self.reference.encode(text) for text in _PROMPTS]

    def _long_prompt(self, number: int) -> list[int]:
        text = f"{number}: " + " ".join(f"Door {door} is shut." for door in range(TOTAL_TOKENS))
        return self.reference.encode(text)[:300]

    def _together(self, asked: Sequence[tuple[list[int], dict[str, Any]]]) -> list[dict[str, Any]]:
        """Their lengths differ, so that the batch changes as they run."""
        with ThreadPoolExecutor(len(asked)) as pool:
            calls = [
                pool.submit(self.server.complete, prompt, _TOKENS - index % 4 * 3, **options)
                for index, (prompt, options) in enumerate(asked)
            ]
            return [call.result() for call in calls]

    def _error(self, prompt: list[int], ids: list[int], edit: Edit | None = None) -> float:
        """By how much the worst of `ids` falls short of being the likeliest."""
        rows = self.reference.logits(prompt, ids)
        if edit:
            for position, row in enumerate(rows):
                edit(row, prompt, ids[:position])
        return float((rows.amax(-1) - rows[range(len(ids)), ids]).max())

    def _greedy(self, edit: Edit | None = None, **options: Any) -> str:
        prompts = self._prompts()
        answers = zip(prompts, self._together([(each, options) for each in prompts]), strict=True)
        return _within(max(self._error(each, got["token_ids"], edit) for each, got in answers))

    def _first_token(self) -> int:
        return int(self.reference.logits(self._prompts()[0], [0]).argmax())

    def _prefix_cache(self) -> str:
        prompt = self._long_prompt(0)
        answers = [self.server.complete(prompt, _TOKENS, cache_salt=salt) for salt in "aab"]
        cached = [answer["cached"] for answer in answers]
        _require(not cached[2], "a prefix was reused under another salt")
        verdict = _within(max(self._error(prompt, answer["token_ids"]) for answer in answers))
        return f"{verdict}; {cached[1]} of {len(prompt)} tokens reused"

    def _logprobs(self, top: int) -> str:
        prompt = self._prompts()[0]
        answer = self.server.complete(
            prompt, _TOKENS, logprobs=top, return_tokens_as_token_ids=True
        )
        ids, given = answer["token_ids"], answer["logprobs"]
        rows = self.reference.logits(prompt, ids).log_softmax(-1)
        errors = (rows[range(len(ids)), ids] - torch.tensor(given["token_logprobs"])).tolist()
        for row, likeliest in zip(rows, given["top_logprobs"], strict=True) if top else ():
            _require(len(likeliest) >= top, f"{len(likeliest)} alternatives of {top}")
            errors += [row[int(name.partition(":")[2])] - got for name, got in likeliest.items()]
            errors.append(row.topk(top).values[-1] - sorted(likeliest.values())[-top])
        return _within(float(max(map(abs, errors))))

    def prompt_logprobs(self) -> str:
        first, *rest = prompt = self._prompts()[2]
        given = self.server.complete(prompt, 1, prompt_logprobs=0)["prompt_logprobs"][1:]
        rows = self.reference.logits([first], rest).log_softmax(-1)
        scores = zip(rows, rest, given, strict=True)
        return _within(
            max(abs(float(row[id]) - got[str(id)]["logprob"]) for row, id, got in scores)
        )

    def _penalties(self) -> str:
        def edit(row: Tensor, prompt: Sequence[int], before: Sequence[int]) -> None:
            seen = list({*prompt, *before})
            row[seen] *= torch.where(row[seen] < 0, 1.3, 1 / 1.3)
            for id, count in Counter(before).items():
                row[id] -= 0.5 + count

        return self._greedy(edit, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=1)

    def _logit_bias(self) -> str:
        id = self._first_token()
        return self._greedy(lambda row, *_: row[id].sub_(20), logit_bias={id: -20})

    def _allowed(self) -> str:
        ids = self._prompts()[2]

        def edit(row: Tensor, *_: object) -> None:
            row[ids] += 1000

        return self._greedy(edit, allowed_token_ids=ids)

    def _bad_words(self) -> str:
        prompt = self._prompts()[0]
        usual = self.server.complete(prompt, _TOKENS)["token_ids"]
        words = {id: str(self.reference.tokenizer.decode(id)) for id in usual}
        id, word = next((id, word) for id, word in words.items() if word.strip().isalpha())
        answer = self.server.complete(prompt, _TOKENS, bad_words=[word])
        _require(id not in answer["token_ids"], f"the answer has {word!r}")
        return f"{word!r} is gone"

    def _min_tokens(self) -> str:
        id = self._first_token()
        options: dict[str, Any] = {"min_tokens": 5, "stop_token_ids": [id], "logit_bias": {id: 100}}
        count = len(self.server.complete(self._prompts()[0], _TOKENS, **options)["token_ids"])
        _require(count == 6, f"the stop token came as number {count}, not 6")
        return "the stop token waited"

    def _filter(self, name: str, value: float) -> str:
        """Only tokens that rank ahead by more than the tolerance count against one."""
        prompts, others, slack = self._prompts(), 0, TOLERANCE / _HOT["temperature"]
        answers = self._together([(prompt, _HOT | {name: value}) for prompt in prompts])
        for prompt, answer in zip(prompts, answers, strict=True):
            ids = answer["token_ids"]
            rows = (self.reference.logits(prompt, ids) / _HOT["temperature"]).log_softmax(-1)
            for row, id in zip(rows, ids, strict=True):
                merit = -(row - row.exp() @ row).abs() if name == "typical_p" else row
                ahead = row[merit > merit[id] + slack].exp()
                is_kept = {
                    "top_k": len(ahead) < value,
                    "min_p": (row[id] + slack - row.max()).exp() >= value,
                }.get(name, ahead.sum() < value + 0.02)
                _require(is_kept, f"token {id} should have been filtered out")
                others += id != int(row.argmax())
        _require(others, "every token was the likeliest")
        return f"{others} tokens were not the likeliest"

    def _seed(self) -> str:
        ask = partial(self.server.complete, self._prompts()[0], _TOKENS, **_HOT)
        first, again, other = (ask(seed=seed)["token_ids"] for seed in (1, 1, 2))
        _require(first == again != other, "one seed gave two answers, or two seeds one")
        return "a seed repeats its answer"

    def _grammars(self) -> str:
        ask = partial(self.server.complete, self._prompts()[0], 64, **_HOT)
        pattern = "[0-9]{3}-[a-f]{2}"
        text = ask(structured_outputs={"regex": pattern})["text"]
        _require(re.fullmatch(pattern, text), f"{text!r} does not match {pattern}")
        choices = [["calm", 1], ["rough", 2]]
        text = ask(structured_outputs={"json": {"enum": choices}})["text"]
        _require(json.loads(text) in choices, f"{text!r} is none of {choices}")
        return "a regex and a schema hold"

    def _images(self) -> str:
        """Two of one size in turn, so that a cache which takes one for the other shows."""
        errors, question = [], {"type": "text", "text": "Which colour is this?"}
        for colour in ("red", "blue"):
            image, file = Image.new("RGB", (256, 64), colour), io.BytesIO()
            image.save(file, "PNG")
            part = {"type": "image", "url": f"data:;base64,{b64encode(file.getvalue()).decode()}"}
            messages = [{"role": "user", "content": [part, question]}]
            body = {"messages": messages, "max_tokens": _TOKENS, "temperature": 0}
            answer = json.loads(
                self.server.call("/v1/chat/completions", body | {"return_token_ids": True})
            )
            ids = answer["choices"][0]["token_ids"]
            prompt, rows = self.reference.chat_logits(messages, image, ids)
            _require(prompt == answer["prompt_token_ids"], "the prompt's tokens differ")
            errors.append(float((rows.amax(-1) - rows[range(len(ids)), ids]).max()))
        return _within(max(errors))

    def _priority(self) -> str:
        """By arrival, the last request could not end before all but one batch had."""
        ask, batch = (
            partial(self.server.complete, self._prompts()[0]),
            self.server.info()["max_batch_size"],
        )
        ask(1, priority=-1)
        with ThreadPoolExecutor(8 * batch) as pool:
            others = [pool.submit(ask, 3 * _TOKENS, ignore_eos=True) for _ in range(8 * batch)]
            wait(others, return_when=FIRST_COMPLETED)
            ask(1, priority=-1)
            passed = sum(not other.done() for other in others)
        _require(passed > batch, f"an urgent request passed only {passed} others")
        return f"an urgent request passed {passed} of {len(others)}"
