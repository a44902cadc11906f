"""The configuration objects. Each refuses a name that it does not know."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tensorrt_llm._stand_in_release import EARLY, LATE
from tensorrt_llm.lora_helper import LoraConfig


class StrictBaseModel(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True)


class QuantAlgo(str, Enum):
    FP8 = "FP8"
    W4A16_AWQ = "W4A16_AWQ"


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None


class CalibConfig(StrictBaseModel):
    calib_dataset: str = "cnn_dailymail"


class PluginConfig(StrictBaseModel):
    gemm_plugin: Literal["auto", "float16", "bfloat16", "fp8"] | None = None
    lora_plugin: Literal["auto"] | None = None
    context_fmha: bool = True
    remove_input_padding: bool = True
    use_paged_context_fmha: bool = True
    multiple_profiles: bool = False
    tokens_per_block: int = 32


class BuildConfig(StrictBaseModel):
    max_input_len: int = 1024
    max_seq_len: int | None = None
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    gather_context_logits: bool = False
    plugin_config: PluginConfig = Field(default_factory=PluginConfig)
    lora_config: LoraConfig = Field(default_factory=LoraConfig)


class PeftCacheConfig(StrictBaseModel):
    optimal_adapter_size: int = 8
    max_adapter_size: int = 64


class SchedulerConfig(StrictBaseModel):
    if LATE:
        waiting_queue_policy: Literal["fcfs", "priority"] = Field(default_factory=lambda: "fcfs")


class KvCacheConfig(StrictBaseModel):
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = Field(default=0.9, gt=0, lt=1)
    host_cache_size: int | None = None
    dtype: str = "auto"
    tokens_per_block: int = 32


class CudaGraphConfig(StrictBaseModel):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False


class DecodingBaseConfig(StrictBaseModel):
    max_draft_len: int | None = None
    if EARLY:
        speculative_model_dir: str | Path | None = None
    else:
        speculative_model: str | Path | None = None
    if not EARLY and not LATE:
        allow_advanced_sampling: bool = False


class NGramDecodingConfig(DecodingBaseConfig):
    max_matching_ngram_size: int = 0
    is_use_oldest: bool = True
    is_public_pool: bool = True


class EagleDecodingConfig(DecodingBaseConfig):
    eagle3_layers_to_capture: set[int] | None = None


class Eagle3DecodingConfig(EagleDecodingConfig):
    pass


class MTPDecodingConfig(DecodingBaseConfig):
    if not LATE:
        num_nextn_predict_layers: int = 1
        num_nextn_predict_layers_from_model_config: int = 1


class SaveHiddenStatesDecodingConfig(DecodingBaseConfig):
    output_directory: str
    write_interval: int = 20
    file_prefix: str = "data"
    eagle3_layers_to_capture: set[int] | None = None


class BaseLlmArgs(StrictBaseModel):
    model: str | Path
    tokenizer: Any = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    dtype: str = "auto"
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    lora_config: LoraConfig | None = None
    peft_cache_config: PeftCacheConfig | None = None
    scheduler_config: SchedulerConfig = Field(default_factory=SchedulerConfig)
    enable_chunked_prefill: bool = False
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    speculative_config: Any = None
    max_batch_size: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = 8192


class TrtLlmArgs(BaseLlmArgs):
    workspace: str | None = None
    build_config: BuildConfig | None = None
    quant_config: QuantConfig | None = None
    calib_config: CalibConfig | None = None


class TorchLlmArgs(BaseLlmArgs):
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)
    attn_backend: str = "TRTLLM"
    enable_iter_perf_stats: bool = False
    disable_overlap_scheduler: bool = False
    stream_interval: int = 1
    load_format: Literal["auto", "dummy"] = Field(default_factory=lambda: "auto")
    if not LATE:
        sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = Field(
            default_factory=lambda: "auto"
        )
