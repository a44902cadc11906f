"""`tgi_trtllm.capture`."""

import os
from collections.abc import Sequence
from typing import Any

from tgi_trtllm._capture.result import CaptureResult
from tgi_trtllm._capture.rows import RowSource
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._options import RuntimeOptions


def capture(
    model_id: str,
    rows: RowSource,
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    layers: Sequence[int] | None = None,
    final_layer: bool = True,
    replicas: int | None = None,
    ray_address: str | None = None,
    **options: Any,
) -> CaptureResult:
    """Saves the model's hidden states for each row, to train a draft model from.

    `rows` is a JSONL, CSV or Parquet file, or dicts, each with `prompt`, `messages` or `input_ids`.
    `output` is a folder or `mooncake://HOST:PORT/PREFIX`; calling again with it resumes. The other
    arguments are the flags of `tgi-trtllm capture`. A row that cannot be captured is in the
    result's `skipped`.
    """
    from tgi_trtllm._capture.job import run_capture

    return run_capture(
        RuntimeOptions.of(model_id, **options),
        rows,
        os.fspath(output),
        format=format,
        layers=layers,
        final_layer=final_layer,
        replication=Replication(replicas, ray_address),
    )
