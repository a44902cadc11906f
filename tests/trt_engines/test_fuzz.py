"""Fuzzes the readers of an engine's manifest and config."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import JSON, fuzz
from tgi_trtllm import UserError
from tgi_trtllm._trt_engines.manifest import MANIFEST_FILE


def places(value, path=()):
    for key, inner in value.items():
        yield (*path, key)
        if isinstance(inner, dict):
            yield from places(inner, (*path, key))


@pytest.mark.parametrize("name", [MANIFEST_FILE, "config.json"])
def test_a_damaged_file_gets_a_verdict_or_a_refusal(built, command, use_gpus, name):
    whole = (built / name).read_text()
    values = JSON | st.sampled_from([-1, 10**12, 10**400, "9.x", float("inf")])

    @fuzz
    @given(st.sampled_from(list(places(json.loads(whole)))), st.lists(values, max_size=1))
    def check(place, replacement):
        holder = content = json.loads(whole)
        for key in place[:-1]:
            holder = holder[key]
        del holder[place[-1]]
        holder |= dict(zip(place[-1:], replacement, strict=False))
        (built / name).write_text(json.dumps(content))
        for architecture in ("9.0", "8.9"):  # The second makes it print a command to rebuild.
            use_gpus(architecture)
            with suppress(UserError):
                status, output = command("inspect", built)
                assert ("It cannot run here" if status else "It can run here") in output

    check()
