"""The `LLM` that builds engines. Its rank files hold the checkpoint's path, which is what the
stand-in Executor loads."""

import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from tensorrt_llm._stand_in_release import LATE, VERSION, fault, record, run_checkpoint_code
from tensorrt_llm.llmapi.llm_args import QuantAlgo, TrtLlmArgs
from tests.trt_engines.folders import write_engine

if LATE:
    raise ModuleNotFoundError(f"No module named {__name__!r}")

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "GPT2LMHeadModel")


class LLM:
    def __init__(self, model, **kwargs):
        for name in kwargs.keys() - TrtLlmArgs.model_fields.keys():
            raise ValueError(f"_TrtLLM got invalid argument: {name}")
        args = TrtLlmArgs(model=model, **kwargs)
        with Path(model, "config.json").open() as file:
            config = json.load(file)
        record("build", arguments=args.model_dump(), config=config)
        if (architecture := config["architectures"][0]) not in _ARCHITECTURES:
            raise NotImplementedError(
                f"The given huggingface model architecture {architecture} is not supported in "
                "TRT-LLM yet"
            )
        if args.calib_config:
            run_checkpoint_code(model)
        self._workspace = tempfile.TemporaryDirectory(dir=args.workspace)
        self._engine_dir = Path(self._workspace.name, "tmp.engine")
        self._build(args)
        Path("model.cache").write_text("timings")
        while fault() == "wait":
            time.sleep(0.02)
        if fault() == "memory":
            raise RuntimeError("CUDA out of memory")
        if fault() == "killed":
            os.kill(os.getpid(), signal.SIGKILL)

    def save(self, engine_dir):
        shutil.copytree(self._engine_dir, engine_dir, dirs_exist_ok=True)

    def shutdown(self):
        self._workspace.cleanup()

    def _build(self, args):
        build = args.build_config.model_dump()
        quantization = args.quant_config
        if quantization.kv_cache_quant_algo and quantization.quant_algo != QuantAlgo.FP8:
            build["plugin_config"]["use_paged_context_fmha"] = False
        step = min(build["max_num_tokens"], build["max_seq_len"] * build["max_batch_size"])
        # A folder of links to a checkpoint is gone after the build.
        checkpoint = Path(args.model)
        if not (checkpoint / "config.json").is_symlink():
            links = [path for path in checkpoint.iterdir() if path.is_symlink()]
            checkpoint = links[0].readlink().parent if links else checkpoint
        write_engine(
            self._engine_dir,
            checkpoint,
            tp_size=args.tensor_parallel_size,
            pp_size=args.pipeline_parallel_size,
            version=VERSION,
            dtype=args.dtype,
            quantization=vars(quantization),
            **build | {"max_num_tokens": step},
        )
        # It saves a tokenizer in its own way, and no generation_config.json.
        (self._engine_dir / "special_tokens_map.json").write_text('{"eos_token": "<resaved>"}')
