"""Images that a message holds as Python objects, as the `data:` URLs that the router reads."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tgi_trtllm._errors import UserError

if TYPE_CHECKING:
    from PIL import Image

_KEYS = ("image", "image_pil", "image_url", "url", "path")
"""Where OpenAI, vLLM and transformers put the image in its part."""
_KINDS = ("image", "image_pil", "image_url", "input_image")
_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def with_data_urls(messages: Any) -> Any:
    """Whatever is not well formed is left for the router to refuse."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        {**message, "content": list(map(_part, message["content"]))}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in messages
    ]


def _part(part: Any) -> Any:
    if not (isinstance(part, Mapping) and part.get("type") in _KINDS):
        return part
    image = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    if isinstance(image, Mapping):  # OpenAI's form, or that of the `datasets` library.
        image = image.get("url", image.get("bytes"))
    # A string is never read as a path, as it may come from someone else's file.
    if not (image is None or isinstance(image, str)):
        image = f"data:;base64,{base64.b64encode(_file(image)).decode()}"
    return {"type": "image_url", "image_url": image}


def _file(image: Any) -> bytes | bytearray:
    if isinstance(image, bytes | bytearray):
        return image
    from PIL import Image

    try:
        if isinstance(image, os.PathLike):
            return Path(image).read_bytes()
        if not isinstance(image, Image.Image):
            image = Image.fromarray(image)
        file, exif = io.BytesIO(), image.getexif()
        _for_png(image).save(file, "PNG", exif=exif, compress_level=1)
    except OSError as error:
        raise UserError(f"Cannot read an image: {error}.") from None
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            "An image must be a URL, a `Path`, a file's bytes, an open PIL image or an array of "
            f"8-bit pixels, and this {type(image).__name__} is none."
        ) from None
    return file.getvalue()


def _for_png(image: "Image.Image") -> "Image.Image":
    if image.mode in _MODES_OF_PNG:
        return image
    if image.mode.startswith(("F", "I")):  # Pillow would clip them to 0 and 255.
        raise UserError(
            f"An image has pixels of Pillow's mode {image.mode}, which does not say what is white. "
            "Scale them to 8 bits."
        )
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
