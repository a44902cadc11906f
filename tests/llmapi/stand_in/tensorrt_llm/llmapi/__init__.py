from tensorrt_llm._stand_in_release import EARLY, LATE, fault
from tensorrt_llm.llmapi.llm import LLM, LoRARequest
from tensorrt_llm.llmapi.llm_args import (
    CalibConfig,
    CudaGraphConfig,
    EagleDecodingConfig,
    KvCacheConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    QuantAlgo,
    QuantConfig,
    SaveHiddenStatesDecodingConfig,
    SchedulerConfig,
    TorchLlmArgs,
)
from tensorrt_llm.llmapi.result import CompletionOutput, RequestError, RequestOutput
from tensorrt_llm.llmapi.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = [
    "LLM",
    "CalibConfig",
    "CompletionOutput",
    "CudaGraphConfig",
    "EagleDecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "QuantAlgo",
    "QuantConfig",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SaveHiddenStatesDecodingConfig",
    "SchedulerConfig",
    "TorchLlmArgs",
]

if not EARLY:
    from tensorrt_llm.llmapi.llm_args import Eagle3DecodingConfig as Eagle3DecodingConfig
if not LATE:
    from tensorrt_llm.llmapi.llm_args import BuildConfig as BuildConfig
if fault() == "import":
    raise OSError("libnvinfer.so.10: cannot open shared object file")
