"""Runs a real Mooncake store, captures into it, and saves what a reader finds there.

Mooncake's client listens on every interface, so this runs only where loopback is the only one.
"""

import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

import tgi_trtllm
from tests.capture.target import id_rows

MASTER = ("127.0.0.1", 50051)
STORE_BYTES = 32 * 2**20


def await_master():
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(MASTER) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("no Mooncake master")


def refusal(action):
    try:
        action()
    except tgi_trtllm.UserError as error:
        return str(error)


def play(model, report):
    from mooncake.store import MooncakeDistributedStore

    address = "{}:{}".format(*MASTER)

    def capture(rows, prefix, master=address, **options):
        return tgi_trtllm.capture(
            model, rows, f"mooncake://{master}/{prefix}", device="cpu", **options
        )

    await_master()
    reader = MooncakeDistributedStore()
    assert reader.setup("127.0.0.1", "P2PHANDSHAKE", STORE_BYTES, 2**24, "tcp", "", address) == 0
    capture(id_rows(3), "run")
    assert reader.remove("run_1_ids", True) == 0
    result = capture(id_rows(3), "run")
    seen = {
        "resumed": [sample.resumed for sample in result.samples],
        "changed": refusal(lambda: capture(id_rows(2), "run")),
        "absent": refusal(lambda: capture(id_rows(1), "run", "127.0.0.1:50052")),
        "full": refusal(
            lambda: capture([{"input_ids": [1] * 250}] * 56, "large", layers=range(13))
        ),
    }
    names = [*result.other_names, *(name for sample in result.samples for name in sample.names)]
    torch.save(seen | {"values": {name: reader.get(name) for name in names}}, report)
    reader.close()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
    master = subprocess.Popen([program, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"])
    try:
        play(*sys.argv[1:])
    finally:
        master.kill()
        master.wait()
