"""An image's file, as a viewer would show it on a white page."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tgi_trtllm._errors import UserError

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP")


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
