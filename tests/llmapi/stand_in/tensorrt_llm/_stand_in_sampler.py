"""What each of the library's samplers makes of `SamplingParams`, as an embedded request."""

from collections import Counter
from dataclasses import dataclass

from tensorrt_llm._stand_in_release import EARLY, LATE
from tensorrt_llm.llmapi.llm_args import NGramDecodingConfig
from tensorrt_llm.llmapi.result import Logprob, RequestError
from tgi_trtllm._contract import Request, Sampling


@dataclass
class Sampler:
    is_cpp: bool
    in_model: bool
    """EAGLE-3 and MTP sample by themselves, and edit no logits."""
    always_greedy: bool
    vocab_size: int
    draws: int = 42

    @classmethod
    def of(cls, args, vocab_size):
        drafts = args.speculative_config
        in_model = drafts is not None and not isinstance(drafts, NGramDecodingConfig)
        greedy = in_model and not LATE and not getattr(drafts, "allow_advanced_sampling", False)
        return cls(not LATE and args.sampler_type == "TRTLLMSampler", in_model, greedy, vocab_size)

    def request(self, id, prompt, parameters, room, salt):
        if parameters.logprobs is not None and self.in_model:
            raise RequestError("return_log_probs not implemented for MTPSampler")
        sampling, bias = self._sampling(parameters), Counter()
        if parameters.embedding_bias is not None and not self.in_model:
            assert parameters.embedding_bias.shape == (self.vocab_size,)
            for token in parameters.embedding_bias.nonzero().flatten().tolist():
                bias[token] += parameters.embedding_bias[token].item()
        # These two penalties count the prompt, beyond the part that they are told to ignore.
        if sampling.frequency_penalty or sampling.presence_penalty:
            for token, count in Counter(prompt[parameters.prompt_ignore_length or 0 :]).items():
                bias[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        stops = [parameters.end_id, *(parameters.stop_token_ids or [])]
        return Request(
            id,
            prompt,
            min(parameters.max_tokens, room),
            stop_token_ids=[token for token in stops if token >= 0],
            sampling=sampling,
            logit_bias=list(bias.items()),
            logprobs=True,
            top_n=0 if self.is_cpp else parameters.logprobs or 0,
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
            # The C++ sampler divides by the temperature first, which scales these two.
            scale = (p.temperature or 1) if self.is_cpp else 1
            options |= {
                "seed": p.seed if p.seed is not None else 0 if self.is_cpp else self.draws,
                "min_p": (p.min_p or 0.0) if temperature else 0.0,
                "repetition_penalty": p.repetition_penalty or 1.0,
                "frequency_penalty": (p.frequency_penalty or 0.0) * scale,
                "presence_penalty": (p.presence_penalty or 0.0) * scale,
            }
        return Sampling(**options)
