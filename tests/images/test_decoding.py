"""Pictures as people save them give the pixels that a viewer shows."""

import io
import struct
import zlib
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image

from tests.images.checkpoints import saved
from tgi_trtllm._errors import UserError
from tgi_trtllm._images.decoding import decode
from tgi_trtllm._offline.pictures import with_data_urls

COLOURS = np.array([[(200, 0, 0), (0, 200, 0), (0, 0, 200)], [(90,) * 3, (0,) * 3, (200, 200, 0)]])
PIXELS = COLOURS.astype(np.uint8).repeat(16, axis=0).repeat(16, axis=1)
RGB = Image.fromarray(PIXELS)
GREY = np.asarray(RGB.convert("L"))
PALETTE = RGB.quantize(6)


@pytest.fixture(autouse=True)
def _restore_pillows_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


def assert_shows(file, expected):
    """Compares the middle of each square, which lossy formats keep."""
    image = decode(file, RGB.width * RGB.height)
    assert (image.mode, image.size) == ("RGB", expected.shape[1::-1])
    expected = np.atleast_3d(expected)[8::16, 8::16].astype(int)
    assert np.abs(np.asarray(image)[8::16, 8::16] - expected).max() <= 4


@pytest.mark.parametrize(
    "file",
    [
        saved(RGB),
        saved(RGB, "JPEG", progressive=True, quality=95),
        saved(RGB.convert("CMYK"), "JPEG", quality=95),
        saved(RGB, "MPO", save_all=True, append_images=[RGB.rotate(180)], quality=95),
        saved(RGB, "JPEG", exif=b"Exif\0\0damaged", quality=95),
        saved(RGB, "WEBP", quality=95),
        saved(PALETTE),
        saved(RGB) + b"trailing bytes",
        saved(RGB, icc_profile=bytes(3 << 20)),
        *(
            saved(RGB, format, save_all=True, append_images=[RGB.rotate(180)], lossless=True)
            for format in ("GIF", "WEBP", "PNG")
        ),
    ],
    ids=range(12),
)
def test_colour(file):
    assert_shows(file, PIXELS)


def test_grey_of_8_and_16_bits():
    assert_shows(saved(RGB.convert("L"), "JPEG", quality=95), GREY)
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    assert_shows(saved(deep), GREY)
    assert_shows(saved(deep, transparency=90 * 257), np.where(GREY == 90, 255, GREY))
    assert_shows(saved(Image.fromarray(GREY > 100)), (GREY > 100) * 255)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(format, orientation):
    # EXIF names the sides of the scene that the first row and the first column were on.
    upright = PIXELS.transpose(1, 0, 2) if orientation > 4 else PIXELS
    flips = {2: [1], 3: [0, 1], 4: [0], 6: [1], 7: [0, 1], 8: [0]}.get(orientation, [])
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(saved(RGB, format, exif=exif, quality=95), np.flip(upright, tuple(flips)))


def test_transparency_lies_on_white():
    half = np.full_like(GREY, 128)
    for format in ("PNG", "WEBP"):
        file = saved(Image.fromarray(np.dstack([PIXELS, half])), format, lossless=True)
        assert_shows(file, PIXELS / 2 + 127)
    assert_shows(saved(Image.fromarray(np.dstack([GREY, half]))), GREY / 2 + 127)
    without_black = np.where(PIXELS.any(axis=2, keepdims=True), PIXELS, 255)
    assert_shows(saved(RGB, transparency=(0, 0, 0)), without_black)
    for format in ("PNG", "GIF"):
        assert_shows(saved(PALETTE, format, transparency=PALETTE.getpixel((24, 24))), without_black)


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "clear", "other"),
    [
        (1, 0, b"\x80", b"\0\1", 0),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x51", b"\0\5", 17),
        (8, 0, b"\5\1", b"\0\5", 1),
        (16, 2, b"\x12\x34" * 3 + b"\x34\0" * 3, b"\x12\x34" * 3, 0x34),
    ],
)
def test_a_pngs_transparent_colour_has_its_own_depth(bits, colour_type, row, clear, other):
    """Two pixels, of which the first is transparent. Pillow cannot write these."""
    header = struct.pack(">IIBB3x", 2, 1, bits, colour_type)
    file = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"tRNS" + clear, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"):
        file += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    assert np.asarray(decode(file, 2)).tolist() == [[[255] * 3, [other] * 3]]


def test_python_objects_keep_their_depth_and_transparency_or_are_refused():
    def file_of(image):
        [message] = with_data_urls([{"content": [{"type": "image", "image": image}]}])
        return b64decode(message["content"][0]["image_url"].partition(",")[2])

    for dtype in ("<u2", ">u2"):
        assert_shows(file_of((GREY.astype(int) * 257).astype(dtype)), GREY)
    clear = Image.new("L", RGB.size)
    for image in (Image.merge("PA", [PALETTE, clear]), Image.new("RGBa", RGB.size)):
        assert_shows(file_of(image), np.full_like(GREY, 255))
    for pixels in (GREY / 255, GREY.astype(np.int32) * 257):
        with pytest.raises(UserError, match="Scale them to 8 bits"):
            file_of(pixels)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_the_header_is_checked_before_the_pixels_are_read(format, monkeypatch):
    file = saved(RGB, format)
    monkeypatch.setattr(type(Image.open(io.BytesIO(file))), "load", None)
    for limit in (RGB.width * RGB.height - 1, 10):
        with pytest.raises(UserError, match="--max-image-pixels"):
            decode(file, limit)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_file_that_is_cut_short(format):
    file = saved(RGB, format)
    for length in (0, 12, len(file) // 2, len(file) * 3 // 4):
        with pytest.raises(UserError, match=r"cut short|not a JPEG"):
            decode(file[:length], 10_000)
