"""Pixels stay bytes until the tower normalizes them, and then are what transformers makes."""

import json
from math import inf, nan

import numpy as np
import pytest

from tests.embedded.vision import MODELS
from tests.images.checkpoints import NAMES, inputs_of, picture, save_processor, user
from tgi_trtllm._images.families import FAMILIES
from tgi_trtllm._images.processor import Processor

UNEVEN = {"do_normalize": True, "image_mean": [0.1, 0.5, 0.7], "image_std": [0.9, 0.2, 0.4]}


@pytest.mark.parametrize("changes", [{}, UNEVEN, {"do_rescale": False}])
@pytest.mark.parametrize("name", NAMES)
def test_normalized_later_they_equal_transformers(tmp_path, name, changes):
    expected = inputs_of(save_processor(tmp_path, name), [user(picture(0))], **changes)
    *_, inputs = Processor(FAMILIES[MODELS[name][0]], tmp_path, tmp_path, changes)(picture(0))
    assert inputs["pixel_values"].dtype == np.uint8
    scale, shift = inputs["normalization"]
    ours, theirs = inputs["pixel_values"] * scale + shift, expected["pixel_values"].numpy()
    if (positions := inputs.get("image_position_ids")) is not None:
        real = (positions != -1).any(axis=-1)
        ours, theirs = ours[real], theirs[real]
    if "image_grid_thw" in inputs:  # The tower repeats the one frame.
        ours = ours.reshape(len(ours), 3, 1, -1).repeat(2, axis=2).reshape(len(ours), -1)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(
    "setting",
    [
        {"image_mean": [0.5, nan, 0.5]},
        {"image_mean": 1e39},
        {"image_std": [0.5, 0.5, 0]},
        {"image_std": inf},
        {"rescale_factor": nan},
        {"rescale_factor": 0},
        {"rescale_factor": 1e37},
        {"size": {"shortest_edge": 256, "longest_edge": nan}},
    ],
    ids=str,
)
def test_numbers_that_would_blind_the_model_are_refused_by_name(tmp_path, setting, in_file):
    save_processor(tmp_path, "qwen3-vl")
    if in_file:
        file = tmp_path / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    with pytest.raises(ValueError, match=next(iter(setting))):
        Processor(FAMILIES["qwen3_vl"], tmp_path, tmp_path, {} if in_file else setting)
