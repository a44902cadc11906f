"""A Ray Data processor with the columns of `ray.data.llm`. It needs the extra `ray`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import gpus_for, require_ray
from tgi_trtllm._options import RuntimeOptions

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["ProcessorConfig", "build_processor"]

_RowFunction = Callable[[dict[str, Any]], dict[str, Any]]
# Bounded, or a row that kills the engine would do so for ever.
_MOST_RETRIES = 5


@dataclass(frozen=True, kw_only=True)
class ProcessorConfig:
    """Takes the place of `vLLMEngineProcessorConfig`."""

    model_source: str | os.PathLike[str]
    """A Hub id, or a folder or s3:// prefix that every node can read."""
    engine_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The options of `LLM`."""
    concurrency: int | tuple[int, int] = 1
    """Actors, each with one engine: a number, or the least and the most."""
    batch_size: int = 128
    max_concurrent_batches: int = 16
    """For each actor. Times `batch_size`, it should be several times the engine's batch."""
    num_cpus: float = 0.5
    """For each actor. Less than 1 leaves a small machine room for the other stages."""
    accelerator_type: str | None = None
    runtime_env: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    should_continue_on_error: bool = True
    """False stops the job at the first row that fails, as `ray.data.llm` does by default."""

    def __post_init__(self) -> None:
        RuntimeOptions.of(self.model_source, **self.engine_kwargs)
        least, most = _actors(self)
        for name, count in [
            ("concurrency", least),
            ("batch_size", self.batch_size),
            ("max_concurrent_batches", self.max_concurrent_batches),
        ]:
            if not isinstance(count, int) or count < 1:
                raise UserError(f"`{name}` must be a whole number from 1, not {count!r}.")
        if not isinstance(most, int) or most < least:
            raise UserError(f"`concurrency` must be (least, most), not {self.concurrency!r}.")


def build_processor(
    config: ProcessorConfig,
    preprocess: _RowFunction | None = None,
    postprocess: _RowFunction | None = None,
) -> Callable[["Dataset"], "Dataset"]:
    """Returns a function that answers the rows of a dataset.

    A row needs `messages`, `tokenized_prompt` or `prompt`, and may have `sampling_params`, and an
    adapter as `model`. `preprocess` returns columns to add to it, and `postprocess` the columns to
    keep. A row that fails skips `postprocess`, and has its reason in `__inference_error__`.
    """
    require_ray()
    from ray.data import ActorPoolStrategy

    from tgi_trtllm._batch import ray_stages

    options = RuntimeOptions.of(config.model_source, **config.engine_kwargs)
    tasks = RowTasks(
        {},
        chat_options={"chat_template_kwargs": config.chat_template_kwargs},
        has_adapters=options.backend_options.enable_lora,
    )
    least, most = _actors(config)

    def process(dataset: "Dataset") -> "Dataset":
        pool = ActorPoolStrategy(
            min_size=least,
            max_size=most,
            max_concurrent_calls_per_actor=config.max_concurrent_batches,
            max_tasks_in_flight_per_actor=config.max_concurrent_batches,
        )
        placement: dict[str, Any] = {
            "accelerator_type": config.accelerator_type,
            "runtime_env": config.runtime_env,
        }
        # A block goes to one actor whole, so a large one would leave the others idle. And each
        # block costs Ray a task in every stage, so small ones would starve the engine.
        batches = dataset.repartition(target_num_rows_per_block=config.batch_size, strict=True)
        prepared = batches.map(partial(ray_stages.prepare, tasks=tasks, preprocess=preprocess))
        answered = prepared.map_batches(
            ray_stages.EngineActor,
            fn_constructor_args=(options,),
            batch_size=config.batch_size,
            batch_format="pyarrow",
            compute=pool,
            num_cpus=config.num_cpus,
            num_gpus=gpus_for(options),
            max_task_retries=_MOST_RETRIES,
            **{name: value for name, value in placement.items() if value is not None},
        )
        go_on = config.should_continue_on_error
        return answered.map(
            partial(ray_stages.finish, postprocess=postprocess, continue_on_error=go_on)
        )

    return process


def _actors(config: ProcessorConfig) -> tuple[int, int]:
    count = config.concurrency
    return (count[0], count[-1]) if isinstance(count, tuple | list) else (count, count)
