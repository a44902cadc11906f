"""The commands whose files release 0.1.0 left in `0.1.0/`, and the small model that they ran on.

The model comes from a Hub cache, because a folder's identity would hold its path.
"""

import json
import shutil
from pathlib import Path

from tests.llmapi.environment import stand_in_environment

RELEASED = Path(__file__).with_name("0.1.0")
MODEL_ID = "team/small"
COMMIT = "5" * 40

_EMBEDDED = ("--model-id", MODEL_ID, "--backend", "embedded", "--device", "cpu")
# With no seed, no second run gives these answers, so a row that is the same was kept.
BATCHES = {
    "columns": ("batch", *_EMBEDDED, "--temperature", 1, "--max-tokens", 12),
    "openai": ("batch", "--model-id", MODEL_ID, "--backend", "synthetic", "--max-tokens", 3),
}
CAPTURE = ("capture", *_EMBEDDED, "--layers", "0,1")
SERVE_ENGINE = ("serve", "--model-id", MODEL_ID, "--backend", "executor", "--port", 0)
BENCH = ("--input-tokens", 8, "--output-tokens", 4, "--concurrency", "1,2", "--seed", 1)


def released(name):
    return json.loads((RELEASED / name).read_bytes())


def batch_files(folder, layout):
    return "-i", folder / f"{layout}.jsonl", "-o", folder / f"{layout}.out.jsonl"


def capture_files(folder):
    return "--input", folder / "rows.jsonl", "--output", folder / "output"


def cached_model(folder):
    """The variables under which MODEL_ID is found without the Hub."""
    repository = folder / "hub" / f"models--{MODEL_ID.replace('/', '--')}"
    shutil.copytree(RELEASED / "model", repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return {"HF_HUB_CACHE": folder / "hub", "HF_HUB_OFFLINE": 1, "TGI_TRTLLM_CACHE": folder}


def engine_machine(folder):
    """The stand-in builder and an H100. The adapter is empty: a server stops as it loads it."""
    (folder / "adapter.so").touch()
    adapter = {"TGI_TRTLLM_ADAPTER": folder / "adapter.so"}
    return cached_model(folder) | stand_in_environment(folder / "machine") | adapter
