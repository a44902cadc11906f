"""Which release is being played, and the files through which a test watches and steers it."""

import json
import os
import runpy
from importlib.metadata import version
from pathlib import Path

VERSION = version("tensorrt_llm")
EARLY = VERSION.startswith("1.2")
"""Has the older spelling wherever 1.2 may differ from 1.3.0rc3, whose source was read."""
LATE = not EARLY and not VERSION.startswith("1.3.0rc")
"""Has no engines and one sampler."""


def record(call, **details):
    if folder := os.environ.get("STAND_IN_FOLDER"):
        with Path(folder, "calls.jsonl").open("a") as file:
            print(json.dumps({"call": call, "pid": os.getpid(), **details}, default=str), file=file)


def fault():
    return _fault_file().read_text() if _fault_file().exists() else ""


def run_checkpoint_code(folder):
    """The library loads these with `trust_remote_code=True`, whatever it was told."""
    for path in Path(folder).glob("*config.json"):
        for name in json.loads(path.read_bytes()).get("auto_map", {}).values():
            runpy.run_path(str(Path(folder, name.partition(".")[0] + ".py")))


def _fault_file():
    return Path(os.environ.get("STAND_IN_FOLDER", os.devnull), "fault")
