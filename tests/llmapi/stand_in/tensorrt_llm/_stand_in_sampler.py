"""What each of the library's samplers makes of `SamplingParams`, as an embedded request."""

import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tensorrt_llm._stand_in_release import EARLY, LATE
from tensorrt_llm.llmapi.llm_args import NGramDecodingConfig
from tensorrt_llm.llmapi.result import Logprob, RequestError
from tgi_trtllm._contract import Request, Sampling


class Penalties:
    """Token counts under a key. The C++ sampler's key is the position in the batch, so a request
    gets another's counts as soon as the batch changes."""

    def __init__(self):
        self._ignored, self._counts = defaultdict(set), defaultdict(Counter)

    def apply(self, key, row, p, scale):
        repetition, ignore = p.repetition_penalty or 1, p.prompt_ignore_length or 0
        presence, frequency = p.presence_penalty or 0, p.frequency_penalty or 0
        if (repetition, presence, frequency) == (1, 0, 0):
            return
        if len(row.tokens) == row.prompt_length:
            size = len(row.logits)
            self._ignored[key] = {token for token in row.tokens[:ignore] if token < size}
            self._counts[key] = Counter(token for token in row.tokens[ignore:] if token < size)
        else:
            self._counts[key][row.tokens[-1]] += 1
        logits, counts = row.logits, self._counts[key]
        for token in self._ignored[key] | counts.keys():
            logits[token] *= repetition if logits[token] < 0 else 1 / repetition
        for token, count in counts.items():
            logits[token] -= (presence + frequency * count) * scale


@dataclass
class Sampler:
    is_cpp: bool
    in_model: bool
    """EAGLE-3 and MTP sample by themselves, and edit no logits."""
    always_greedy: bool
    vocab_size: int
    overlaps: bool
    ranks: int
    draws: int = 42
    penalties: Penalties = field(default_factory=Penalties)

    @classmethod
    def of(cls, args, vocab_size):
        drafts = args.speculative_config
        in_model = drafts is not None and not isinstance(drafts, NGramDecodingConfig)
        greedy = in_model and not LATE and not getattr(drafts, "allow_advanced_sampling", False)
        is_cpp = not LATE and args.sampler_type == "TRTLLMSampler"
        ranks = args.tensor_parallel_size * args.pipeline_parallel_size
        return cls(is_cpp, in_model, greedy, vocab_size, not args.disable_overlap_scheduler, ranks)

    def edit(self, position, row, parameters):
        """An exception here fails the step."""
        if processor := parameters.logits_processor:
            # With overlap, the step is queued before the last one's tokens have been read.
            late = self.overlaps and len(row.tokens) > row.prompt_length
            tokens = row.tokens[: len(row.tokens) - late]
            processor(row.id, row.logits.view(1, 1, -1), [tokens], None, None)
        if self.in_model:
            return
        if (bias := parameters.embedding_bias) is not None:
            if self.is_cpp and self.vocab_size % self.ranks:
                raise RuntimeError("Incompatible buffer sizes")
            assert bias.shape == (self.vocab_size,)
            row.logits.add_(bias)
        if self.is_cpp:  # It has divided by the temperature first.
            self.penalties.apply(position, row, parameters, parameters.temperature or 1)
        elif LATE:
            self.penalties.apply(row.id, row, parameters, 1)

    def request(self, id, prompt, parameters, room, salt):
        if parameters.logprobs is not None and self.in_model:
            raise RequestError("return_log_probs not implemented for MTPSampler")
        parameters.logits_processor = pickle.loads(pickle.dumps(parameters.logits_processor))
        stops = [parameters.end_id, *(parameters.stop_token_ids or [])]
        return Request(
            id,
            prompt,
            min(parameters.max_tokens, room),
            stop_token_ids=[token for token in stops if token >= 0],
            sampling=self._sampling(parameters),
            logprobs=True,
            top_n=0 if self.is_cpp else parameters.logprobs or 0,
            prompt_logprobs=LATE and parameters.prompt_logprobs is not None,
            cache_namespace=0 if salt is None else hash(salt) % 2**64,
        )

    def logprobs(self, token, asked):
        """One position's entry, or None."""
        if asked is None or (EARLY and asked == 0):
            return None
        entry = {id: Logprob(value) for id, value in token.top}
        if self.is_cpp or not EARLY:
            entry.setdefault(token.id, Logprob(token.logprob))
        return entry

    def _sampling(self, p):
        filtered = p.top_k is not None or p.top_p is not None
        if self.is_cpp:
            temperature = (p.temperature or 1) if filtered and p.top_k != 1 else 0
        else:
            greedy = p.top_k == 1 or (p.temperature is None and not filtered) or self.always_greedy
            temperature = 0 if greedy else 1 if p.temperature is None else p.temperature
        complete = self.is_cpp or (LATE and not self.in_model)
        self.draws += 1
        options = {"seed": self.draws}
        if temperature:
            top_k = min(p.top_k or 0, 1024) if self.is_cpp else p.top_k or 0
            options |= {"temperature": temperature, "top_k": top_k, "top_p": p.top_p or 1.0}
        if complete:
            options |= {
                "seed": p.seed if p.seed is not None else 0 if self.is_cpp else self.draws,
                "min_p": (p.min_p or 0.0) if temperature else 0.0,
            }
        return Sampling(**options)
