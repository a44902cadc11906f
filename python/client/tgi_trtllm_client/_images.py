"""Images for a request."""

import base64
import os
from pathlib import Path

_MEDIA_TYPES = {b"\xff\xd8\xff": "jpeg", b"\x89PNG": "png", b"GIF8": "gif", b"RIFF": "webp"}


def data_url(image: str | os.PathLike[str] | bytes) -> str:
    """A JPEG, PNG, GIF or WebP file, by its path or its bytes, as a `data:` URL."""
    file = image if isinstance(image, bytes) else Path(image).read_bytes()
    kinds = (f"image/{kind}" for start, kind in _MEDIA_TYPES.items() if file.startswith(start))
    return f"data:{next(kinds, '')};base64,{base64.b64encode(file).decode()}"
