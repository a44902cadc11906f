"""An image's file, as a viewer would show it on a white page."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from tgi_trtllm._errors import UserError

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP")
_PNG_DEPTH_OFFSET = 24
# Photoshop's metadata can pass the default of 1 MiB. Pillow still bounds the sum of all texts.
PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20


def decode(file: bytes, max_pixels: int) -> Image.Image:
    """In RGB, and the first frame of an animation. An error reads on from "an image that", and
    never quotes a decoder."""
    limit = f"--max-image-pixels ({max_pixels:,}); scale it down"
    # Pillow's own check covers what it allocates while it opens a GIF.
    Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise UserError(f"has {image.width} x {image.height} pixels, more than {limit}")
        image.load()
        if image.format == "PNG" and "transparency" in image.info:
            _scale_transparent_colour(image, file[_PNG_DEPTH_OFFSET])
        with suppress(Exception):  # Viewers ignore EXIF data that they cannot read.
            ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"has more pixels than {limit}") from None
    except UnidentifiedImageError:
        raise UserError("is not a JPEG, PNG, GIF or WebP file") from None
    except Exception:  # Pillow raises a dozen types.
        raise UserError("is damaged or cut short") from None


def _scale_transparent_colour(image: Image.Image, bits: int) -> None:
    """Pillow brings the pixels to 8 bits, and leaves this colour as the file has it."""
    colour = image.info["transparency"]
    if image.mode == "L" and colour < 2**bits:
        image.info["transparency"] = colour * 255 // (2**bits - 1)
    elif image.mode == "RGB" and bits == 16:
        image.info["transparency"] = tuple(level >> 8 for level in colour)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits of grey to 255, and so make nearly all of it white.
        levels = np.asarray(image)
        clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
