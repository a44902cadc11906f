"""What Mooncake's client is told, with a mock in its place."""

import socket
import sys
from unittest.mock import Mock

import pytest

from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._capture.stores.mooncake import Mooncake

TORCHSPECS = {"MOONCAKE_METADATA_SERVER": "http://127.0.0.1/a", "MOONCAKE_DEVICE_NAME": "mlx5_0"}
MOONCAKES = {"MOONCAKE_TE_META_DATA_SERVER": "http://127.0.0.1/b", "MOONCAKE_DEVICE": "mlx5_1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("P2PHANDSHAKE", "")),
        (TORCHSPECS, ("http://127.0.0.1/a", "mlx5_0")),
        (TORCHSPECS | MOONCAKES, ("http://127.0.0.1/b", "mlx5_1")),
    ],
)
def test_torchspecs_variables_apply_unless_mooncakes_are_set(monkeypatch, variables, expected):
    for name in TORCHSPECS | MOONCAKES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    library = Mock()
    setup = library.MooncakeDistributedStore.return_value.setup
    setup.return_value = 0
    monkeypatch.setitem(sys.modules, "mooncake.store", library)
    with socket.create_server(("127.0.0.1", 0)) as master:
        output = f"mooncake://127.0.0.1:{master.getsockname()[1]}/run"
        Mooncake(Spec(output, "torchspec", layers=(1,), final_layer=True, depth=2))
    _, metadata_server, _, _, _, device, _ = setup.call_args.args
    assert (metadata_server, device) == expected
