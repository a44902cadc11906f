"""Which TensorRT-LLM is needed, and which is installed."""

from importlib import metadata

from tgi_trtllm._errors import UserError

PINNED_VERSION = "1.2.1"
"""The last stable release with engines. An engine loads only in the release that built it."""


def installed_version(distribution: str = "tensorrt_llm") -> str | None:
    """Read from the package's metadata, because importing TensorRT-LLM starts MPI."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_pinned(version: str | None) -> bool:
    return version is not None and version.partition("+")[0] == PINNED_VERSION


def require_pinned_release() -> None:
    installed = installed_version()
    if not is_pinned(installed):
        found = f"{installed} is installed" if installed else "it is not installed"
        other = "--backend llmapi" if installed else "--backend embedded"
        raise UserError(
            f"Engines need TensorRT-LLM {PINNED_VERSION}, but {found}. Use the tgi-trtllm image, "
            f"which has it, or serve the checkpoint without an engine: {other}."
        )
