"""What the library's sampler can honour, and a request in its terms.

`SamplingParams` accepts every option in every release, and the sampler ignores those it lacks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tgi_trtllm._backends.llmapi.library import Library
from tgi_trtllm._backends.llmapi.logits import LogitsProcessor, has_penalties, is_typical
from tgi_trtllm._backends.llmapi.resumed_grammar import ResumedGrammar
from tgi_trtllm._backends.llmapi.speculation import Speculation
from tgi_trtllm._contract import Capabilities, Request, Sampling

_NO_TOKEN = -1
_NEVER = -1e9
"""A bias that no logit overcomes. It is finite, so that it can be scaled by a temperature."""
_PROMPT_LOGITS_BYTES = 2**31
"""The library sets no GPU memory aside for them, and running out would end it."""


@dataclass(frozen=True)
class LibrarySampler:
    library: Library
    is_cpp: bool
    capabilities: Capabilities
    vocab_size: int
    fails_on_bias: bool
    """The C++ sampler does, for the whole batch, if it pads the vocabulary for the ranks."""
    sees_every_token: bool
    """Whether our logits processor does."""

    @staticmethod
    def of(
        library: Library,
        arguments: dict[str, Any],
        speculation: Speculation | None,
        vocab_size: int,
    ) -> "LibrarySampler":
        is_cpp = arguments.get("sampler_type") == "TRTLLMSampler"
        complete = (is_cpp or not library.has_two_samplers) and speculation is None
        in_model = speculation is not None and speculation.samples_in_the_model
        greedy_only = (
            speculation is not None
            and in_model
            and library.has_two_samplers
            and not library.takes("allow_advanced_sampling", speculation.configuration)
        )
        # Before `logprobs_mode`, the PyTorch sampler reported the top tokens, not the sampled one.
        reports_sampled = is_cpp or library.samples_with("logprobs_mode")
        logprobs = reports_sampled and speculation is None
        sees_every_token = is_cpp and arguments["disable_overlap_scheduler"]
        own_penalties = complete and not is_cpp and library.samples_with("prompt_ignore_length")
        rows = max(arguments["max_seq_len"], arguments["max_num_tokens"] or 0)
        prompt_logits_fit = 4 * rows * vocab_size <= _PROMPT_LOGITS_BYTES
        policy = (arguments.get("scheduler_config") or {}).get("waiting_queue_policy")
        honoured = {
            "priority": library.has_priorities and policy == "priority",
            "sampling": not greedy_only,
            "seed": complete,
            "min_p": complete,
            "typical_p": is_cpp,
            "penalties": sees_every_token or own_penalties,
            "bad_words": sees_every_token,
            "allowed_token_ids": not in_model,
            "logit_bias": not in_model,
            "min_new_tokens": not in_model,
            "logprobs": logprobs,
            "prompt_logprobs": logprobs and library.scores_prompts and prompt_logits_fit,
        }
        capabilities = Capabilities(
            {name for name in honoured if honoured[name]},
            max_top_k=1024 if is_cpp else None,
            max_top_n=20 if logprobs and not is_cpp else 0,
            grammar_excludes_typical_p=True,
        )
        ranks = arguments.get("tensor_parallel_size", 1) * arguments.get(
            "pipeline_parallel_size", 1
        )
        padded = vocab_size % ranks != 0
        return LibrarySampler(
            library, is_cpp, capabilities, vocab_size, is_cpp and padded, sees_every_token
        )

    def parameters(
        self,
        request: Request,
        count: int,
        stops: Sequence[int],
        banned: Sequence[int],
        seed: int,
        resumed: ResumedGrammar | None,
    ) -> Any:
        """To sample up to `count` tokens, none of them `banned`, and end at one of `stops`."""
        api = self.library.api
        # The C++ sampler swallows `end_id`, but gives a stop word and its log probability. The
        # PyTorch sampler gives both, and matches stop words slowly.
        end_id = _NO_TOKEN if self.is_cpp or not stops else stops[0]
        keywords: dict[str, Any] = {
            "max_tokens": count,
            "end_id": end_id,
            "pad_id": 0,
            "stop_token_ids": [id for id in stops if id != end_id] or None,
            "include_stop_str_in_output": True,
            "detokenize": False,
            **self._sampling(request.sampling, seed),
            **self._edits(request, count, banned, resumed),
        }
        if request.logprobs or request.top_n:
            # Not 0, which some releases take for "none" and others for "the sampled token".
            keywords["logprobs"] = max(1, request.top_n)
        if request.prompt_logprobs:
            keywords["prompt_logprobs"] = request.top_n
        if (grammar := request.grammar) and not resumed:
            kind = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}[grammar.kind]
            keywords["guided_decoding"] = api.GuidedDecodingParams(**{kind: grammar.source})
        return api.SamplingParams(**keywords)

    def _sampling(self, sampling: Sampling, seed: int) -> dict[str, Any]:
        """Neutral values are spelt out, so that no release fills in a default of the model's."""
        if is_typical(sampling):  # Our logits processor applies the filters.
            sampling = replace(sampling, top_k=0, top_p=1.0, min_p=0.0)
        keywords: dict[str, Any] = {"top_k": 1}
        if sampling.temperature:
            keywords = {
                "temperature": sampling.temperature,
                "top_k": sampling.top_k,
                # With neither filter set, the C++ sampler is greedy at any temperature.
                "top_p": sampling.top_p,
                "min_p": sampling.min_p,
                # PyTorch keeps seeds as signed numbers.
                "seed": seed % 2**63 if "seed" in self.capabilities.options else None,
            }
        return keywords

    def _edits(
        self, request: Request, count: int, banned: Sequence[int], resumed: ResumedGrammar | None
    ) -> dict[str, Any]:
        """What changes the logits: by the library where it gets that right, else by us."""
        sampling, prompt_length = request.sampling, len(request.prompt)
        bias = defaultdict[int, float](float)
        for id, value in request.logit_bias:
            bias[id] += value
        bias.update(dict.fromkeys(banned, _NEVER))
        biased = bias or request.allowed_token_ids
        ours = has_penalties(sampling) or is_typical(sampling) or request.bad_words or resumed
        if self.is_cpp and (ours or (biased and self.fails_on_bias)):
            return {"logits_processor": LogitsProcessor(request, bias, count, resumed)}
        keywords: dict[str, Any] = {"repetition_penalty": sampling.repetition_penalty}
        if sampling.frequency_penalty or sampling.presence_penalty:
            keywords["frequency_penalty"] = sampling.frequency_penalty
            keywords["presence_penalty"] = sampling.presence_penalty
            keywords["prompt_ignore_length"] = prompt_length
        if biased:
            keywords["embedding_bias"] = self._dense(bias, request.allowed_token_ids)
        return keywords

    def _dense(self, bias: Mapping[int, float], allowed: Sequence[int]) -> Any:
        import torch

        row = torch.zeros(self.vocab_size, dtype=torch.float32)
        row[list(bias)] = torch.tensor(list(bias.values()), dtype=torch.float32)
        if allowed:
            row += torch.full_like(row, 2 * _NEVER).index_fill_(0, torch.tensor(allowed), 0)
        return row
