"""The limits on a request's images. `router/src/config.rs` has the same fields."""

from dataclasses import dataclass
from typing import Annotated, TypedDict

from tgi_trtllm._options.flag import IMAGES, Flag


@dataclass(frozen=True)
class ImageOptions:
    allowed_media_domains: Annotated[
        str | None,
        Flag(
            "Where images may be fetched from, with commas: `example.com`, `*.example.com`, `*` "
            "for any public host, or addresses such as `10.0.0.0/8`.",
            IMAGES,
            "HOSTS",
            default_text="none; only `data:` URLs are read",
        ),
    ] = None
    max_images: Annotated[
        int, Flag("Images in one request. 0 is `--language-model-only`.", IMAGES, minimum=0)
    ] = 100
    max_image_bytes: Annotated[
        int,
        Flag(
            "The size of all of a request's image files.",
            IMAGES,
            "BYTES",
            aliases=["--max-image-fetch-size"],
            other_variables=["MAX_IMAGE_FETCH_SIZE"],
            maximum=1 << 40,
        ),
    ] = 64 << 20
    max_image_pixels: Annotated[
        int, Flag("Pixels in one image. A request's images may have 8 times as many.", IMAGES)
    ] = 1 << 26
    image_cache_gib: Annotated[
        float,
        Flag(
            "Host memory for processed images, in GiB.",
            IMAGES,
            "GIB",
            vllm_keyword="mm_processor_cache_gb",
            minimum=0,
        ),
    ] = 4.0


class ImageKeywords(TypedDict, total=False):
    """The fields above as keywords of `LLM`, for type checkers."""

    # Begin generated: keywords (`make options`)
    allowed_media_domains: str
    max_images: int
    max_image_bytes: int
    max_image_pixels: int
    image_cache_gib: float
    # End generated
