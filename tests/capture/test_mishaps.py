"""Interruptions, edits of the input and a full disk, in a seeded order."""

import random
import threading
from contextlib import suppress
from itertools import count
from unittest import mock

import pytest

from tests.capture.target import files_limited_to, id_rows, write_rows
from tgi_trtllm import UserError
from tgi_trtllm._capture.stores.folder import Folder
from tgi_trtllm._capture.worker import CaptureRunner
from tgi_trtllm._embedded.engine import Engine

MISHAPS = ("interrupt", "full disk", "edit", "edit and interrupt", "edit in between")


@pytest.mark.parametrize(
    ("seed", "format"), list(enumerate(["speculators", "specforge", "modelopt"]))
)
def test_a_result_means_each_row_once_with_its_own_states(
    target, tmp_path, monkeypatch, seed, format
):
    # So that most of the file is still unread when the first sample is written.
    monkeypatch.setattr(CaptureRunner, "capacity", 8)
    rows = [row | {"padding": "x" * 9000} for row in id_rows(24)]
    draw, source, output = random.Random(seed), tmp_path / "rows.jsonl", tmp_path / "out"
    put = Folder.put

    def capture(rows):
        result = target.capture(write_rows(source, rows), output, format=format)
        target.assert_samples(result, rows, format, output)
        return result

    def capture_through(mishap):
        writes, at, other = count(), draw.randrange(1, 3), draw.sample(rows, len(rows))

        def put_or_fail(folder, sample):
            number = next(writes)
            if "edit" in mishap and number == at:
                write_rows(source, other)
            if "interrupt" in mishap and number > at + 1:
                raise KeyboardInterrupt
            put(folder, sample)

        with mock.patch.object(Folder, "put", put_or_fail):
            capture(rows)

    with suppress(KeyboardInterrupt):
        capture_through("interrupt")
    for mishap in draw.sample(MISHAPS, len(MISHAPS)):
        with suppress(UserError, KeyboardInterrupt):
            if mishap == "full disk":
                with files_limited_to(draw.randrange(250_000, 300_000)):
                    capture(rows)
            elif mishap == "edit in between":
                capture(draw.sample(rows, len(rows)))
            else:
                capture_through(mishap)
    assert any(sample.resumed for sample in capture(rows).samples)


def test_a_hung_step_stops_the_capture_and_it_resumes(target, tmp_path):
    rows, released, steps, step = id_rows(12), threading.Event(), count(), Engine.step

    def step_or_hang(engine):
        if next(steps) == 12:
            released.wait(120)
            raise RuntimeError("released")
        return step(engine)

    with (
        mock.patch.object(Engine, "step", step_or_hang),
        pytest.raises(UserError, match=r"no step in 5 s \(--watchdog-timeout\).\s.*resumes"),
    ):
        target.capture(rows, tmp_path, watchdog_timeout=5)
    released.set()
    result = target.capture(rows, tmp_path)
    target.assert_samples(result, rows, "speculators", tmp_path)
    assert 0 < sum(sample.resumed for sample in result.samples) < len(rows)
