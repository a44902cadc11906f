"""What speculators reads beside the samples: a saved `datasets.Dataset`, and token counts."""

import json
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

import pyarrow as pa
import torch

from tgi_trtllm._capture.result import DATA_SET
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.stores.folder import Folder

_ARROW, _COUNTS, _INFO, _STATE = DATA_SET
_LIST = pa.list_(pa.int64())
_SCHEMA = pa.schema({"input_ids": _LIST, "loss_mask": _LIST, "seq_len": pa.int64()})
_BATCH_ROWS = 1000


def write_dataset(
    folder: Folder, rows: Iterable[TokenizedRow | None], digest: str
) -> tuple[str, ...]:
    """The reader finds a file by its row's place, so a skipped row (None) stays as an empty one."""
    counts: Counter[int] = Counter()
    remaining = iter(rows)
    with folder.writing(_ARROW) as file, pa.ipc.new_stream(file, _SCHEMA) as stream:
        while batch := list(islice(remaining, _BATCH_ROWS)):
            ids: list[Any] = [row.ids if row else [] for row in batch]
            masks: list[Any] = [row.loss_mask if row else [] for row in batch]
            stream.write_batch(pa.record_batch([ids, masks, list(map(len, ids))], schema=_SCHEMA))
            for row in filter(None, batch):
                counts.update(row.ids[row.loss_mask == 1].tolist())
    with folder.writing(_COUNTS) as file:
        torch.save(dict(counts), file)
    state: dict[str, Any] = {
        "_data_files": [{"filename": _ARROW}],
        "_fingerprint": digest[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": "torch",
        "_output_all_columns": False,
        "_split": None,
    }
    records = {_INFO: {}, _STATE: state}
    for name, record in records.items():
        folder.put_record(name, json.dumps(record).encode())
    return DATA_SET
