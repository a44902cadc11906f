"""The Hugging Face Hub, and its cache when the Hub fails. A model's files come from one commit."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.hub import cache, faults

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 20
_DOWNLOADS_AT_ONCE = 8
_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Listing:
    commit: str
    files: list[str]
    why_cached: str | None = None
    """Why the Hub is not used, if it is not."""


_listings: dict[tuple[str, str | None], _Listing] = {}
"""A process looks each branch up once."""


class _DownloadError(UserError):
    def __init__(self, message: str, repo_id: str, revision: str | None) -> None:
        super().__init__(message)
        self.source = repo_id, revision


def list_files(repo_id: str, revision: str | None) -> list[str]:
    return _listing(repo_id, revision).files


def download(repo_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    """Fetches the matching files. Returns their folder, which is named after the commit.

    Every file comes from the commit that was listed, even if the branch has moved since.
    `snapshot_download` would list the repository again, which not every mirror can do.
    """
    listing = _listing(repo_id, revision)
    cached = cache.snapshot(repo_id, listing.commit)
    wanted = matching(listing.files, patterns)
    if missing := [name for name in wanted if not (cached and (cached / name).exists())]:
        if listing.why_cached:
            del _listings[repo_id, revision]  # The next try asks the Hub again.
            raise UserError(
                f"The cached copy of {repo_id} lacks {_summary(missing)}, and "
                f"{listing.why_cached}. Start once with the Hub in reach, to finish the download."
            )
        logger.info("Downloading %s from %s", _summary(missing), repo_id)
        cache.save_listing(repo_id, listing.commit, listing.files)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(partial(_download_file, repo_id, revision, listing.commit), missing))
    snapshot = cache.snapshot(repo_id, listing.commit)
    if snapshot is None:
        raise UserError(f"{repo_id} has none of the files that are needed. Check --revision.")
    if cache.snapshot(repo_id, revision) is None:
        cache.point(repo_id, revision, listing.commit)
    return snapshot


def keep(repo_id: str, revision: str | None) -> None:
    """Makes the listed commit the one that starts without the Hub. Call it once that is whole."""
    cache.point(repo_id, revision, _listing(repo_id, revision).commit)


def forget(repo_id: str, revision: str | None) -> None:
    """Makes the next call look the branch up again."""
    _listings.pop((repo_id, revision), None)


def or_last_whole_copy(fetch: Callable[_P, _T]) -> Callable[_P, _T]:
    """If `fetch` cannot download a branch's new commit, runs it again on the one that was kept."""

    @wraps(fetch)
    def fetch_or_fall_back(*arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return fetch(*arguments, **options)
        except _DownloadError as failure:
            kept = _cached_listing(*failure.source, why=f"its new commit failed. {failure}")
            if kept is None or kept.commit == _listings[failure.source].commit:
                raise
            _warn(failure.source[0], kept)
            _listings[failure.source] = kept
            return fetch_or_fall_back(*arguments, **options)

    return fetch_or_fall_back


def matching(files: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """As in a shell, `*` does not reach into subfolders."""
    patterns = list(patterns)
    return [
        name
        for name in files
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


def _listing(repo_id: str, revision: str | None) -> _Listing:
    if (repo_id, revision) not in _listings:
        _listings[repo_id, revision] = _look_up(repo_id, revision)
    return _listings[repo_id, revision]


def _look_up(repo_id: str, revision: str | None) -> _Listing:
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        why = "HF_HUB_OFFLINE is set"
        if listing := _cached_listing(repo_id, revision, why):
            return listing
        raise _not_cached(repo_id, revision, why)
    ask = partial(HfApi().model_info, repo_id, revision=revision, timeout=_LISTING_SECONDS)
    try:
        info = faults.retry(ask, has_copy=cache.snapshot(repo_id, revision) is not None)
    # The errors of a failed connection differ with the HTTP library of each huggingface-hub.
    except Exception as error:
        why = faults.describe(error)
        if listing := _cached_listing(repo_id, revision, why):
            _warn(repo_id, listing)
            return listing
        refusal = faults.refusal(repo_id, revision, error)
        raise refusal or _not_cached(repo_id, revision, why) from error
    return _Listing(str(info.sha), [file.rfilename for file in info.siblings or []])


def _cached_listing(repo_id: str, revision: str | None, why: str) -> _Listing | None:
    snapshot = cache.snapshot(repo_id, revision)
    return _Listing(snapshot.name, cache.listing(repo_id, snapshot), why) if snapshot else None


def _warn(repo_id: str, cached: _Listing) -> None:
    logger.warning("Using the cached copy of %s, because %s", repo_id, cached.why_cached)


def _not_cached(repo_id: str, revision: str | None, why: str) -> UserError:
    from huggingface_hub import constants

    name = f"{repo_id} at revision {revision}" if revision else repo_id
    return UserError(
        f"{name} is neither a folder nor in the cache at {constants.HF_HUB_CACHE}, and {why}. "
        "Download it on a connected machine, or give the folder that holds it."
    )


def _download_file(repo_id: str, revision: str | None, commit: str, name: str) -> None:
    from huggingface_hub import errors, hf_hub_download

    try:
        faults.retry(partial(hf_hub_download, repo_id, name, revision=commit))
    except Exception as error:
        only_this_file = isinstance(error, errors.EntryNotFoundError)
        message = (None if only_this_file else faults.refusal(repo_id, commit, error)) or (
            f"Could not download {name} from {repo_id}: {faults.first_line(error)}"
        )
        raise _DownloadError(str(message), repo_id, revision) from error


def _summary(files: list[str]) -> str:
    return ", ".join(files) if len(files) <= 3 else f"{len(files)} files"
