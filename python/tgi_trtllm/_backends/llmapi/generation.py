"""One request, from its submission to its last update."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tgi_trtllm._backends.llmapi.adapters import Adapters
from tgi_trtllm._backends.llmapi.grammars import GuidedDecoding
from tgi_trtllm._backends.llmapi.logits import is_typical
from tgi_trtllm._backends.llmapi.resumed_grammar import ResumedGrammar
from tgi_trtllm._backends.llmapi.sampler import LibrarySampler
from tgi_trtllm._backends.segments import SEGMENT_TOKENS
from tgi_trtllm._contract import Image, Prefill, Request, Token, Update

if TYPE_CHECKING:
    from tgi_trtllm._backends.llmapi.images import TextPrompts

_OTHER_SEED = 0x9E3779B97F4A7C15
_TOKENS_TO_END_A_CHARACTER = 8
_RESPELLING_TOKENS = 64
"""By how much a prompt may grow when it goes as text, and is tokenized again."""


@dataclass(frozen=True)
class Generator:
    llm: Any
    sampler: LibrarySampler
    grammars: GuidedDecoding
    draft_tokens: int
    longest_prompt: int
    adapters: Adapters | None = None
    text_prompts: "TextPrompts | None" = None

    async def generate(self, request: Request, deliver: Callable[[Update], None]) -> None:
        """Raises what the library raises. Cancelling the task aborts the request."""
        keywords = {"priority": _library_priority(request.priority)} if request.priority else {}
        if not (request.adapter and self.adapters):
            return await self._generate(request, deliver, keywords)
        async with self.adapters.turn(request) as lora:
            await self._generate(request, deliver, keywords | {"lora_request": lora})

    async def _generate(
        self, request: Request, deliver: Callable[[Update], None], keywords: dict[str, Any]
    ) -> None:
        if request.grammar and (request.min_new_tokens or is_typical(request.sampling)):
            other = "a minimum number of tokens" if request.min_new_tokens else "typical_p"
            error = f"a grammar cannot be combined with {other}"
            return deliver(Update(request.id, end="failed", error=error))
        stops = list(dict.fromkeys(request.stop_token_ids))
        # The library reuses a prefix only under the salt that stored it.
        # A reused block yields no logits, so a prompt that is scored gets a salt of its own.
        reuses = request.reuse_prefix and not request.prompt_logprobs
        namespace = request.cache_namespace if reuses else secrets.randbits(64)
        keywords["cache_salt"] = _cache_salt(namespace, request.images)
        generation = _Generation(self, request, keywords, deliver, [])
        guarded = request.grammar and "logit_bias" in self.sampler.capabilities.options
        while not generation.ended:
            done = len(generation.sampled)
            count = self._segment_tokens(request, done)
            seed = request.sampling.seed + done * _OTHER_SEED
            if stops and done < request.min_new_tokens:
                # Its `min_tokens` holds back one stop token of several, and one sampler counts the
                # prompt. So the opening is a segment of its own, with every stop token banned.
                await generation.sample(min(count, request.min_new_tokens - done), [], stops, seed)
            else:
                banned = self.grammars.special_token_ids if guarded else []
                await generation.sample(count, stops, banned, seed)

    def _segment_tokens(self, request: Request, done: int) -> int:
        """A segment takes all the rest if no other could follow it."""
        left = request.max_new_tokens - done
        if request.grammar and not (self.grammars.vocabulary and self.sampler.sees_every_token):
            return left
        spare = _RESPELLING_TOKENS if self.text_prompts else 0
        fits = len(request.prompt) + done + SEGMENT_TOKENS + spare <= self.longest_prompt
        return min(left, SEGMENT_TOKENS) if fits else left


@dataclass
class _Generation:
    generator: Generator
    request: Request
    keywords: dict[str, Any]
    """For `generate_async`, in every segment."""
    deliver: Callable[[Update], None]
    sampled: list[int]
    started: bool = False
    ended: bool = False

    async def sample(
        self, count: int, stops: Sequence[int], banned: Sequence[int], seed: int
    ) -> None:
        generator, request = self.generator, self.request
        texts = generator.text_prompts
        texts = texts if texts and texts.is_needed(request) else None
        left = request.max_new_tokens - len(self.sampled)
        most = min(count + _TOKENS_TO_END_A_CHARACTER, left) if texts else count
        resumed, vocabulary = None, generator.grammars.vocabulary
        if request.grammar and vocabulary and self.sampled:
            resumed = ResumedGrammar(vocabulary, request.grammar, self.sampled)
        parameters = generator.sampler.parameters(request, most, stops, banned, seed, resumed)
        inputs = [*request.prompt, *self.sampled]
        if texts:
            inputs = await texts.inputs(generator.llm, inputs, request, parameters)
        elif generator.text_prompts:
            generator.text_prompts.check_ids(inputs)
        result = generator.llm.generate_async(
            inputs, sampling_params=parameters, streaming=True, **self.keywords
        )
        end = len(self.sampled) + count

        def is_over() -> bool:
            return len(self.sampled) >= end and not (texts and texts.splits_character(self.sampled))

        read, steps = 0, 1
        try:
            # Every step yields the same object, with its lists grown.
            async for _ in result:
                output = result.outputs[0]
                update = self._update(output, read, stops, is_over)
                read += len(update.tokens)
                if generator.draft_tokens and result.decoding_iter > steps:
                    verified, steps = result.decoding_iter - steps, result.decoding_iter
                    update.drafted = verified * generator.draft_tokens
                    update.accepted = min(max(len(update.tokens) - verified, 0), update.drafted)
                if not self.started:
                    self.started = True
                    update.prefill = Prefill(cached_tokens=result.cached_tokens)
                    if request.prompt_logprobs:
                        update.prefill.logprobs = self._prompt_scores(output)
                        self.request = replace(request, prompt_logprobs=False)
                if result.finished and update.end is None and read < count:
                    self._end_early(update, output.finish_reason, stops)
                self.ended = update.end is not None
                self.deliver(update)
                if self.ended or (texts and is_over()):
                    return
        finally:
            # Nothing waits for the abort: a request that was still queued never answers it.
            if not result.finished:
                with suppress(Exception):  # It fails if the library has shut down.
                    result.abort()

    def _prompt_scores(self, output: Any) -> list[Token]:
        """Entry i scores token i + 1, so the last is the answer's first."""
        entries = zip(self.request.prompt[1:], output.prompt_logprobs[:-1], strict=True)
        return [_token(id, entry, self.request.top_n) for id, entry in entries]

    def _update(
        self, output: Any, start: int, stops: Sequence[int], is_over: Callable[[], bool]
    ) -> Update:
        """The end follows from the tokens, since the samplers break ties differently."""
        request = self.request
        update = Update(request.id)
        logprobs = output.logprobs or ()
        for index in range(start, len(output.token_ids)):
            id = output.token_ids[index]
            self.sampled.append(id)
            entry = logprobs[index] if index < len(logprobs) else {}
            update.tokens.append(_token(id, entry, request.top_n))
            if id in stops:
                update.end = "stop_token"
            elif len(self.sampled) == request.max_new_tokens:
                update.end = "length"
            if update.end or is_over():
                break
        return update

    @staticmethod
    def _end_early(update: Update, reason: str | None, stops: Sequence[int]) -> None:
        if reason == "length":  # The library's own limit on a sequence.
            update.end = "length"
        elif reason == "stop" and stops:  # A sampler that swallows `end_id`.
            update.tokens.append(Token(stops[0], None))
            update.end = "stop_token"
        else:
            update.end, update.error = "failed", f"TensorRT-LLM ended the request: {reason}"


def _cache_salt(namespace: int, images: Sequence[Image]) -> str | None:
    """The library hashes an image's pixels and not its shape, so the salt has the shapes. The last
    stands for all that follow, so that a chat keeps its cache while its images are of one size."""
    shapes = ["{}x{}".format(*image.inputs["pixels"].shape) for image in images]
    while len(shapes) > 1 and shapes[-1] == shapes[-2]:
        shapes.pop()
    return " ".join([f"{namespace:x}", *shapes]) if namespace or shapes else None


def _library_priority(priority: int) -> float:
    """The library's run from 0 to 1, and the highest goes first."""
    return 0.5 - 0.5 * priority / (abs(priority) + 1024)


def _token(id: int, logprobs: dict[int, Any], top_n: int) -> Token:
    """`logprobs` has the likeliest tokens, and the sampled one whether or not it is among them."""
    own = logprobs[id].logprob if id in logprobs else None
    if not top_n:
        return Token(id, own)
    ranked = sorted(logprobs.items(), key=lambda item: -item[1].logprob)
    return Token(id, own, [(other, entry.logprob) for other, entry in ranked[:top_n]])
