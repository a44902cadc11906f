"""States cross to the host on a stream of their own, while later steps reuse the GPU's memory."""

import pytest
import torch
from safetensors.torch import load_file

from tests.capture.target import Target
from tests.embedded.driving import random_prompt

pytestmark = pytest.mark.gpu


def test_each_sample_is_its_own_rows(tmp_path):
    target = Target(tmp_path / "model")
    rows = [{"input_ids": random_prompt(1 + 23 * row, row)} for row in range(40)]
    options = {"device": "cuda", "dtype": "float16", "max_batch_prefill_tokens": 600}
    result = target.capture(rows, tmp_path / "out", layers=[0, 1, 2], final_layer=False, **options)
    for sample, row in zip(result.samples, rows, strict=True):
        states = load_file(tmp_path / "out" / sample.names[0])["hidden_states"].flatten(1).float()
        expected = target.states(row["input_ids"], (0, 1, 2))[0]
        assert torch.all((states - expected).norm(dim=1) < 0.05 * expected.norm(dim=1))
