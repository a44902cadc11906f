"""The Hugging Face Hub, and its cache when the Hub is out of reach."""

import logging
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

from tgi_trtllm._errors import UserError

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 20
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class _Listing:
    commit: str
    files: list[str]


def list_files(repo_id: str, revision: str | None) -> list[str]:
    return _listing(repo_id, revision).files


def download(repo_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    """Fetches the matching files. Returns their folder, which is named after the commit.

    Every file comes from the commit that was listed, even if the branch has moved since.
    `snapshot_download` would list the repository again, which not every mirror can do.
    """
    listing = _listing(repo_id, revision)
    cached = _cached_snapshot(repo_id, listing.commit)
    wanted = matching(listing.files, patterns)
    if missing := [name for name in wanted if not (cached and (cached / name).exists())]:
        logger.info("Downloading %s from %s", _summary(missing), repo_id)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(partial(_download_file, repo_id, listing.commit), missing))
    snapshot = _cached_snapshot(repo_id, listing.commit)
    if snapshot is None:
        raise UserError(f"{repo_id} has none of the files that are needed. Check --revision.")
    _remember_revision(repo_id, revision, snapshot)
    return snapshot


def matching(files: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """As in a shell, `*` does not reach into subfolders."""
    patterns = list(patterns)
    return [
        name
        for name in files
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


@cache
def _listing(repo_id: str, revision: str | None) -> _Listing:
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        return _cached_listing(repo_id, revision, "HF_HUB_OFFLINE is set")
    try:
        info = HfApi().model_info(repo_id, revision=revision, timeout=_LISTING_SECONDS)
    # The errors of a failed connection differ with the HTTP library of each huggingface-hub.
    except Exception as error:
        if refusal := _refusal(repo_id, revision, error):
            raise refusal from error
        why = f"the Hub cannot be reached ({_first_line(error)})"
        listing = _cached_listing(repo_id, revision, why)
        logger.warning("Using the cached copy of %s, because %s", repo_id, why)
        return listing
    return _Listing(str(info.sha), [file.rfilename for file in info.siblings or []])


def _cached_listing(repo_id: str, revision: str | None, why: str) -> _Listing:
    from huggingface_hub import constants

    snapshot = _cached_snapshot(repo_id, revision)
    if snapshot is None:
        name = f"{repo_id} at revision {revision}" if revision else repo_id
        raise UserError(
            f"{name} is neither a folder nor in the cache at {constants.HF_HUB_CACHE}, and {why}. "
            "Download it on a connected machine, or give the folder that holds it."
        )
    files = [path.relative_to(snapshot) for path in snapshot.rglob("*") if path.is_file()]
    return _Listing(snapshot.name, sorted(path.as_posix() for path in files))


def _cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    try:
        # Asking for no file accepts a snapshot that holds only some, as ours do.
        folder = snapshot_download(
            repo_id, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return Path(folder)


def _download_file(repo_id: str, commit: str, name: str) -> None:
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(repo_id, name, revision=commit)
    except Exception as error:
        only_this_file = isinstance(error, errors.EntryNotFoundError)
        raise (None if only_this_file else _refusal(repo_id, commit, error)) or UserError(
            f"Could not download {name} from {repo_id}: {_first_line(error)}"
        ) from error


def _remember_revision(repo_id: str, revision: str | None, snapshot: Path) -> None:
    """Points the cached branch or tag at `snapshot`, for a later start without the Hub.

    The library does so only when it resolves the name itself.
    """
    if _cached_snapshot(repo_id, revision) == snapshot:
        return
    reference = snapshot.parent.parent / "refs" / (revision or "main")
    unfinished = reference.with_name(f"{reference.name}.{uuid.uuid4().hex}.tmp")
    with suppress(OSError):  # A read-only cache still serves this start.
        reference.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(snapshot.name)
        unfinished.replace(reference)


def _refusal(repo_id: str, revision: str | None, error: Exception) -> UserError | None:
    """The message for a definite answer from the Hub, as opposed to a failure to get one."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"{repo_id} is gated. Accept its terms on its Hub page, and set HF_TOKEN to a token "
            "of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{repo_id} has no branch, tag or commit {revision!r}. Check --revision.")
    if isinstance(error, errors.HFValidationError):
        return UserError(f"{repo_id!r} is neither a folder nor a Hub id of the form owner/name.")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return UserError(
            f"{repo_id} is not a folder, and the Hub offers no such model. Check the spelling; "
            "for a private model, set HF_TOKEN to a token that may read it."
        )
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _summary(files: list[str]) -> str:
    return ", ".join(files) if len(files) <= 3 else f"{len(files)} files"
