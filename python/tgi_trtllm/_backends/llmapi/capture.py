"""TensorRT-LLM's own capture mode, which saves one unchunked prompt at a time to a file."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tgi_trtllm._backends.hidden_states import Failure, HiddenStates, Prompt, Step
from tgi_trtllm._backends.llmapi.arguments import (
    Arguments,
    check_precision,
    configured,
    merge_arguments,
    read_options_file,
)
from tgi_trtllm._backends.llmapi.backend import check_machine, sixteen_bit_dtype, vocabulary_size
from tgi_trtllm._backends.llmapi.library import Library, import_library
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.checkpoint import readable_checkpoint

_FILE_SECONDS = 60


class LlmApiReader:
    def __init__(
        self, model: Model, options: BackendOptions, layers: tuple[int, ...], depth: int
    ) -> None:
        check_precision(options)
        if 0 in layers:
            raise UserError(
                "--backend llmapi captures only layers' outputs. Leave 0 out of --layers."
            )
        check_machine(model, options)
        self._library = library = import_library()
        arguments = _arguments(library, model, options)
        self.max_tokens: int = arguments["max_num_tokens"]
        self.vocab_size = vocabulary_size(model)
        self._layers = layers
        self._inner = sorted({layer for layer in layers if layer <= depth})
        with ExitStack() as stack:
            self._scratch = Path(stack.enter_context(TemporaryDirectory(prefix="tgi-trtllm-")))
            # The library binds itself to the event loop of its first request.
            self._loop = stack.enter_context(closing(asyncio.new_event_loop()))
            dtype = sixteen_bit_dtype(model, options)
            trust = options.trust_remote_code
            folder = stack.enter_context(readable_checkpoint(model, dtype, trust_remote_code=trust))
            try:
                saving = library.api.SaveHiddenStatesDecodingConfig(
                    output_directory=str(self._scratch),
                    # It never writes a last, partial group.
                    write_interval=1,
                    # It names a state by the layer that produced it.
                    eagle3_layers_to_capture={layer - 1 for layer in self._inner},
                )
                self._llm = library.load(
                    model=str(folder),
                    trust_remote_code=trust,
                    skip_tokenizer_init=True,
                    speculative_config=saving,
                    **configured(library, arguments, None),
                )
            except Exception as error:
                raise self._failure(f"could not load {model.id}", error) from error
            stack.callback(self._llm.shutdown)
            self._resources = stack.pop_all()

    def read(self, prompts: Iterable[Prompt]) -> Iterator[Step]:
        for row in prompts:
            try:
                self._loop.run_until_complete(self._prefill(row))
            except Exception as error:
                raise self._failure(f"failed on row {row.number}", error) from error
            saved = self._saved(row)
            inner = saved["aux_hidden_states"].unflatten(1, (len(self._inner), -1)).unbind(dim=1)
            by_layer = dict(zip(self._inner, inner, strict=True))
            states = torch.stack([by_layer.get(n, saved["hidden_state"]) for n in self._layers], 1)
            if not states.isfinite().all():
                yield [Failure(row.number, "its states are not finite")]
            elif not states.flatten(2).any(dim=2).any(dim=0).all():
                raise UserError(
                    "TensorRT-LLM left the states empty, as it does for an architecture that "
                    "cannot capture them. Use --backend embedded."
                )
            else:
                yield [HiddenStates(row.number, states)]

    def close(self) -> None:
        self._resources.close()

    async def _prefill(self, row: Prompt) -> None:
        parameters = self._library.api.SamplingParams(max_tokens=1, end_id=0)
        async for _ in self._llm.generate_async(row.ids, parameters, streaming=True):
            pass

    def _saved(self, row: Prompt) -> dict[str, Any]:
        """Another process writes the file, in place, and numbers it by a count of its own."""
        deadline = time.monotonic() + _FILE_SECONDS
        while time.monotonic() < deadline:
            for path in self._scratch.glob("*.pt"):
                with suppress(EOFError, OSError, RuntimeError):
                    entries: list[dict[str, Any]] = torch.load(path, weights_only=True)
                    path.unlink()
                    for entry in entries:
                        if entry["input_ids"].tolist() == row.ids:
                            return entry
            time.sleep(0.005)
        raise UserError(
            f"TensorRT-LLM saved no states for row {row.number}. Check that {self._scratch.parent} "
            "has room, or use --backend embedded."
        )

    def _failure(self, what: str, error: Exception) -> UserError:
        cause = error.__cause__ or error
        return UserError(
            f"TensorRT-LLM {self._library.version} {what}: {type(cause).__name__}: {cause}"
        )


def _arguments(library: Library, model: Model, options: BackendOptions) -> Arguments:
    """The library takes a row's states from the start of one step's, so all of it must be there."""
    from_file = read_options_file(options.llmapi_options)
    arguments = merge_arguments(library, model, options, None, from_file)
    asked = options.max_input_tokens or options.max_total_tokens or arguments["max_num_tokens"]
    longest = min(asked, arguments["max_seq_len"] - 1)
    arguments["kv_cache_config"]["enable_block_reuse"] = False
    arguments.pop("sampler_type", None)
    return arguments | {
        "enable_chunked_prefill": False,
        "enable_iter_perf_stats": False,
        "cuda_graph_config": None,
        "max_batch_size": 1,
        "max_num_tokens": longest,
        "max_seq_len": longest + 1,
    }
