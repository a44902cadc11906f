"""The Hugging Face Hub, and its cache when the Hub is out of reach."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from tgi_trtllm._errors import UserError

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 20


@dataclass(frozen=True)
class _Listing:
    commit: str
    files: list[str]


def list_files(repo_id: str, revision: str | None) -> list[str]:
    return _listing(repo_id, revision).files


def download(repo_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    """Fetches the matching files. Returns their folder, which is named after the commit."""
    from huggingface_hub import snapshot_download

    listing = _listing(repo_id, revision)
    wanted = matching(listing.files, patterns)
    cached = _cached_snapshot(repo_id, revision)
    if cached and cached.name == listing.commit and all((cached / n).exists() for n in wanted):
        return cached
    logger.info("Downloading %s from %s", _summary(wanted), repo_id)
    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=wanted))
    except Exception as error:
        raise _refusal(repo_id, revision, error) or UserError(
            f"Could not download {repo_id}: {_first_line(error)}"
        ) from error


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
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))
    return snapshot_in(folder, revision)


def snapshot_in(cached_repository: Path, revision: str | None) -> Path | None:
    """Finds a revision in one `models--owner--name` folder of the Hub's cache."""
    revision = revision or "main"
    reference = cached_repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = cached_repository / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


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
