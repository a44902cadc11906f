"""transformers' processor of a checkpoint, for one image at a time."""

import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image

# Under its top-level name, transformers 5.17 refuses it without torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tgi_trtllm._errors import UserError
from tgi_trtllm._images.families import Family
from tgi_trtllm._model.files import read_json_if_present
from tgi_trtllm._model.processor import image_settings

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_AS_BYTES = {"do_rescale": False, "do_normalize": False}
"""The tower's device does these. Until then, an image is a quarter as much to copy and to keep."""
_ONE_FRAME = {"temporal_patch_size": 1}
"""Qwen's tower takes a picture as two equal frames of a video, and repeats it itself."""


def load_processor(
    family: Family, folder: Path, tokenizer_folder: Path, changes: dict[str, Any]
) -> Any:
    """`AutoProcessor` would also load the parts for video and audio, which need torchvision."""
    of_images = _load(AutoImageProcessor, folder, **changes)
    known = getattr(getattr(of_images, "valid_kwargs", None), "__annotations__", ())
    if unknown := [name for name in changes if not (name in known or hasattr(of_images, name))]:
        raise ValueError(f"{type(of_images).__name__} has no {', '.join(unknown)}")
    settings = read_json_if_present(folder / "processor_config.json") | {
        "image_processor": of_images,
        "tokenizer": _load(transformers.AutoTokenizer, tokenizer_folder),
        "video_processor": None,
        "feature_extractor": None,
    }
    kind = getattr(transformers, family.processor)
    names = inspect.signature(kind.__init__).parameters.keys() & settings.keys()
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**{name: settings[name] for name in names})


class Processor:
    def __init__(
        self, family: Family, folder: Path, tokenizer_folder: Path, changes: dict[str, Any]
    ) -> None:
        """Some of `changes` count only as the processor is made, and others only in a call."""
        _check_finite(image_settings(folder) | changes)
        self._processor = load_processor(family, folder, tokenizer_folder, changes)
        self._family, self._changes = family, changes | _AS_BYTES
        self._by_channel = _normalization(self._processor.image_processor)
        if family.channels == "first in a patch":
            self._changes |= _ONE_FRAME

    def __call__(self, image: Image.Image) -> tuple[list[int], str, dict[str, Any]]:
        """What takes the placeholder's place, as ids and as text, and the vision tower's inputs."""
        # The numpy processors of transformers 4 would take a height of 4 or less for the channels.
        is_fast = type(self._processor.image_processor).__name__.endswith("Fast")
        guesses = transformers.__version__.startswith("4.") and not is_fast
        layout = {"input_data_format": "channels_last"} if guesses and image.height <= 4 else {}
        try:
            output = self._processor(
                text=[self._family.placeholder],
                images=[[image]],
                add_special_tokens=False,
                return_tensors="pt",
                **self._changes | layout,
            )
        except ValueError as error:
            size = f"{image.width} x {image.height} pixels"
            raise UserError(f"has a shape that this model cannot take: {size}") from error
        ids = output["input_ids"][0].tolist()
        text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        # A mask of 64-bit integers would be two fifths of SmolVLM's inputs.
        inputs = {
            name: (value.bool() if name.endswith("_mask") else value).numpy()
            for name, value in output.items()
            if name not in _OF_TEXT
        }
        # Some processors give the same whole numbers as floats.
        pixels = inputs["pixel_values"] = inputs["pixel_values"].astype(np.uint8, copy=False)
        return ids, text, inputs | {"normalization": self._normalization_of(pixels)}

    def _normalization_of(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        if self._family.channels == "planes":
            return self._by_channel[:, :, None, None]
        if self._family.channels == "first in a patch":
            return self._by_channel.repeat(pixels.shape[-1] // 3, axis=1)
        return np.tile(self._by_channel, pixels.shape[-1] // 3)


def _check_finite(settings: dict[str, Any]) -> None:
    """Python's JSON reads NaN and Infinity, and a processor would compute with them."""
    for name, value in settings.items():
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise ValueError(f"its {name} is {value}, and must be finite") from None


def _normalization(settings: Any) -> NDArray[np.float32]:
    """[2, channels]: what to multiply a pixel's bytes by, and what to add."""
    factor = settings.rescale_factor if settings.do_rescale else 1
    mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
    with np.errstate(all="ignore"):
        stds = np.broadcast_to(std, 3)
        scale, shift = by_channel = np.array([factor / stds, -np.divide(mean, stds)], np.float32)
        black, white = shift, 255 * scale + shift
    if not (np.isfinite([black, white]).all() and (black != white).all()):
        raise ValueError(
            f"its rescale_factor ({factor}), image_mean ({mean}) and image_std ({std}) must keep "
            "black and white finite, and apart"
        )
    return by_channel


def _load(auto: Any, folder: Path, **changes: Any) -> Any:
    return auto.from_pretrained(folder, trust_remote_code=False, **changes)
