"""Images through the whole GPU path, graphs and overlap included, against transformers."""

import pytest
import torch

from tests.embedded.driving import answer_all, assert_greedy, greedy_errors, load
from tests.embedded.vision import (
    MODELS,
    WithImages,
    image_crowd,
    picture,
    request_of,
    save_vision_model,
)
from tests.gpu.compare import record_compiles
from tests.gpu.test_engine_on_gpu import both_widths, drift
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu

# One for each thing that an image asks of the decoder's kernels.
NAMES = [name for name in ("qwen3-vl", "qwen3.5", "gemma3", "gemma4-moe") if name in MODELS]
SETTINGS = {"initializer_range": 0.08}
SMALL = {"device": "cuda", "max_batch_total_tokens": 2048, "max_batch_prefill_tokens": 280}
"""Images replay a graph in steps of up to 256 tokens, and none in larger ones."""


def requests(model):
    """The last has an image that is longer than a tile, and that a chunk's end falls into."""
    return [*image_crowd(model), request_of(150, picture(model, 20, (10, 14)), 40)]


@pytest.mark.parametrize("name", NAMES)
def test_float32_agrees_closely(tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # It would convolve in TF32.
    model = save_vision_model(tmp_path, name, **SETTINGS).cuda()
    engine = load(tmp_path, dtype="float32", speculate=3, **SMALL)
    answers = answer_all(engine, asked := requests(model), arrivals_per_step=2)
    answers += answer_all(engine, asked[-1:])
    assert answers[-1].prefill.cached_tokens
    for request, answered in zip(asked + asked[-1:], answers, strict=True):
        assert_greedy(WithImages(model, request), request, answered, tolerance=2e-3)


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_is_as_close_as_transformers_and_nothing_compiles_late(
    tmp_path, monkeypatch, name
):
    model, narrow = both_widths(save_vision_model(tmp_path, name, **SETTINGS))
    engine = load(tmp_path, dtype="bfloat16", **SMALL)
    warm_up(engine)
    compiled = record_compiles(monkeypatch)
    answers = answer_all(engine, asked := requests(model), arrivals_per_step=1)
    assert compiled == []
    ours, theirs = [], []
    for request, answered in zip(asked, answers, strict=True):
        wide, rounded = WithImages(model, request), WithImages(narrow, request)
        ours.append(greedy_errors(wide, request.prompt, answered)[0])
        theirs.append(drift(wide, rounded, request, answered))
    assert torch.cat(ours).mean() < 1.5 * torch.cat(theirs).mean()
