"""huggingface-hub's cache, and beside each snapshot the list of all that its commit holds.

A snapshot alone cannot tell a file that the commit lacks from one whose download failed.
"""

import json
import uuid
from contextlib import suppress
from pathlib import Path

_LISTINGS = ".tgi-trtllm/v1/listings"


def snapshot(repo_id: str, revision: str | None) -> Path | None:
    """The folder of a commit, or of the one that a cached branch or tag points at."""
    from huggingface_hub import errors, snapshot_download

    try:
        # Asking for no file accepts a snapshot that holds only some, as ours do.
        folder = snapshot_download(
            repo_id, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return Path(folder)


def point(repo_id: str, revision: str | None, commit: str) -> None:
    """Points a cached branch or tag at `commit`. The library does so only for names it resolves."""
    current = snapshot(repo_id, revision)
    if current is None or current.name != commit:
        _write(_folder(repo_id) / "refs" / (revision or "main"), commit)


def save_listing(repo_id: str, commit: str, files: list[str]) -> None:
    _write(_folder(repo_id) / _LISTINGS / commit, json.dumps(files))


def listing(repo_id: str, snapshot: Path) -> list[str]:
    """For a snapshot that another program fetched, the files that are there."""
    with suppress(OSError, ValueError):
        return list(json.loads((_folder(repo_id) / _LISTINGS / snapshot.name).read_bytes()))
    files = (path.relative_to(snapshot) for path in snapshot.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in files)


def _folder(repo_id: str) -> Path:
    from huggingface_hub import constants, file_download

    name = file_download.repo_folder_name(repo_id=repo_id, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser() / name


def _write(path: Path, text: str) -> None:
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    with suppress(OSError):  # A read-only cache still serves this start.
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(text)
        unfinished.replace(path)
