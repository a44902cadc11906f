"""The `LLM` of the PyTorch runtime."""

import json
import os
import sys
import threading
import time
from dataclasses import dataclass, fields
from pathlib import Path

from tensorrt_llm._stand_in_images import InputProcessor, Prompt
from tensorrt_llm._stand_in_release import LATE, fault, record, run_checkpoint_code
from tensorrt_llm._torch.models import MODEL_CLASS_MAPPING
from tensorrt_llm.llmapi.llm_args import (
    MTPDecodingConfig,
    NGramDecodingConfig,
    SaveHiddenStatesDecodingConfig,
    TorchLlmArgs,
)
from tensorrt_llm.llmapi.result import RequestError


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""

    def __post_init__(self):
        if not Path(self.lora_path).exists():
            raise ValueError(f"lora_path ({self.lora_path}) does not exist.")


class LLM:
    def __init__(self, model, tokenizer=None, trust_remote_code=False, **kwargs):
        for name in kwargs.keys() - TorchLlmArgs.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {name}")
        self.args = args = TorchLlmArgs(
            model=model, tokenizer=tokenizer, trust_remote_code=trust_remote_code, **kwargs
        )
        drafts = args.speculative_config
        record(
            "LLM",
            arguments=args.model_dump(exclude={"tokenizer"}),
            speculation=drafts and type(drafts).__name__,
            reports_usage=LATE and os.environ.get("TRTLLM_NO_USAGE_STATS") != "1",
            # mpi4py has each worker run this again.
            main_script=getattr(sys.modules["__main__"], "__file__", None),
        )
        run_checkpoint_code(model)
        architecture = json.loads(Path(model, "config.json").read_text())["architectures"][0]
        if architecture not in MODEL_CLASS_MAPPING:
            raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {architecture}")
        if architecture == "Qwen3NextForCausalLM":
            assert not args.kv_cache_config.enable_block_reuse, (
                "requires block reuse to be disabled"
            )
        if architecture == "Gemma3ForConditionalGeneration" and args.attn_backend != "FLASHINFER":
            raise AttributeError("'TrtllmAttentionMetadata' object has no attribute 'plan'")
        if isinstance(drafts, NGramDecodingConfig):
            assert drafts.max_draft_len > 0 and drafts.max_matching_ngram_size > 0
        if drafts and not LATE and args.sampler_type == "TRTLLMSampler":
            raise ValueError("trtllm_sampler and speculation enabled together is not supported")
        if isinstance(drafts, MTPDecodingConfig) and not LATE:
            drafts.max_draft_len = drafts.num_nextn_predict_layers
        if fault() == "load":
            raise RuntimeError("Executor worker returned error") from MemoryError(
                "no room on GPU 0"
            )

        if isinstance(drafts, SaveHiddenStatesDecodingConfig):
            from tensorrt_llm._stand_in_capture import SavingWorker as Worker
        else:
            from tensorrt_llm._stand_in_worker import Worker

        self._worker = Worker(args)
        self.input_processor = self._worker.input_processor = InputProcessor(model, tokenizer)

    def _generate(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        streaming=False,
        cache_salt=None,
        priority=0.5,
    ):
        if not 0 <= priority <= 1:
            raise ValueError("priority must be in [0, 1]")
        if self._worker.is_shut_down:
            raise RuntimeError("LLM is shutting down")
        prompt = self._prompt(inputs)
        inputs = prompt.ids
        assert streaming and isinstance(inputs, list) and isinstance(inputs[0], int)
        if not self.args.enable_chunked_prefill and len(inputs) > self.args.max_num_tokens:
            raise RequestError("The prompt should not exceed max_num_tokens")
        if sampling_params.end_id is None:
            sampling_params.end_id = self.args.tokenizer.eos_token_id
        given = {f.name: getattr(sampling_params, f.name) for f in fields(sampling_params)}
        record(
            "generate_async",
            prompt=inputs,
            cache_salt=cache_salt,
            **given | {"embedding_bias": None},
        )
        return self._worker.submit(prompt, sampling_params, cache_salt, lora_request, priority)

    def generate_async(
        self, inputs, sampling_params=None, lora_request=None, streaming=False, cache_salt=None
    ):
        return self._generate(inputs, sampling_params, lora_request, streaming, cache_salt)

    if LATE:
        generate_async = _generate

        def preprocess(self, inputs, sampling_params=None):
            record("preprocess", thread=threading.current_thread().name)
            return self._prompt(inputs)

    def _prompt(self, inputs):
        if isinstance(inputs, dict):
            return self.input_processor(inputs)
        return inputs if isinstance(inputs, Prompt) else Prompt(inputs)

    def get_stats(self, timeout=2):
        record("get_stats")
        while fault() == "stats":  # It waits for the worker's reply.
            record("get_stats waits")
            time.sleep(0.01)
        return self._worker.take_iterations()

    def shutdown(self):
        record("shutdown")
        self._worker.shut_down()
