from dataclasses import dataclass
from typing import Any

from tensorrt_llm._stand_in_release import EARLY, LATE


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | None = None
    regex: str | None = None
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    embedding_bias: Any = None
    logits_processor: Any = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    min_p: float | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    guided_decoding: GuidedDecodingParams | None = None
    detokenize: bool = True
    if not EARLY:
        logprobs_mode: Any = None
    if LATE:
        prompt_logprobs_simple_format: bool = False

    def __post_init__(self):
        if not 0 <= (self.top_p or 0) <= 1 or (self.top_k or 0) < 0 or (self.temperature or 0) < 0:
            raise ValueError("top_p, top_k or temperature is out of range")
