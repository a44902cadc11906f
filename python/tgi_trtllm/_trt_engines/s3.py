"""An s3:// prefix, whose objects are fetched once.

boto3 finds the credentials and the endpoint (AWS_ENDPOINT_URL) as every AWS tool does.
"""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.hub import matching
from tgi_trtllm._scratch import cache_folder, digest, exclusive_scratch

logger = logging.getLogger(__name__)

SCHEME = "s3://"
_LAST_WHOLE_COPY = "listing.json"


class _Unavailable(UserError):
    """S3 gave an error, or no answer."""


def fetch_with(url: str, fetch: Callable[["Prefix"], Path]) -> Path:
    """Runs `fetch`, which returns a folder inside a snapshot, on the prefix as it is now.

    If S3 fails, it runs on the listing that it last succeeded with.
    """
    bucket, _, path = url.removeprefix(SCHEME).partition("/")
    path = f"{path.rstrip('/')}/" if path else ""
    client = _client(url)
    cache = cache_folder("s3") / digest([client.meta.endpoint_url, bucket, path])[:16]
    try:
        cached = json.loads((cache / _LAST_WHOLE_COPY).read_text())
    except (OSError, ValueError):
        cached = {}
    last = Prefix(url, bucket, path, client, cache, etags=cached, cached_etags=cached)
    try:
        current = replace(last, etags=_etags(client, url, bucket, path))
        folder = fetch(current)
    except _Unavailable as error:
        if not cached:
            raise
        logger.warning("Using the cached copy of %s: %s", url, error.__cause__)
        return fetch(last)
    if current.etags != cached and folder.is_relative_to(current.snapshot(current.etags)):
        with exclusive_scratch(cache / "downloading") as scratch:
            (scratch / "listing").write_text(json.dumps(current.etags))
            (scratch / "listing").replace(cache / _LAST_WHOLE_COPY)
    return folder


@dataclass(frozen=True)
class Prefix:
    """Has the methods of `_model.repository.Repository`."""

    name: str
    bucket: str
    path: str
    client: Any
    cache: Path
    etags: dict[str, str]
    """Of every object, by its name below the prefix."""
    cached_etags: dict[str, str]
    """The same for the last whole copy. Empty if there is none."""
    folder: None = None

    def files(self, patterns: Iterable[str]) -> list[str]:
        return matching(self.etags, patterns)

    def snapshot(self, etags: dict[str, str]) -> Path:
        """The folder is named after the listing, so files of two uploads never mix in it."""
        return self.cache / digest(etags)[:16]

    def fetch(self, patterns: Iterable[str]) -> Path:
        patterns = list(patterns)
        names = self.files(patterns)
        wanted = {name: self.etags[name] for name in names}
        for etags in (self.cached_etags, self.etags):
            snapshot = self.snapshot(etags)
            unchanged = wanted == {name: etags[name] for name in matching(etags, patterns)}
            if unchanged and all((snapshot / name).exists() for name in names):
                return snapshot
        with exclusive_scratch(self.cache / "downloading") as scratch:
            for name in names:
                if not (snapshot / name).exists():
                    self._download(name, scratch / "object", snapshot / name)
        return snapshot

    def _download(self, name: str, partial: Path, target: Path) -> None:
        logger.info("Downloading %s%s/%s%s", SCHEME, self.bucket, self.path, name)
        key = self.path + name
        try:
            self.client.download_file(self.bucket, key, str(partial))
            etag = self.client.head_object(Bucket=self.bucket, Key=key)["ETag"]
            if etag == self.etags[name]:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(target)
                return
        except Exception as error:  # botocore, s3transfer and the disk each have their own.
            raise _failure(self.name, error) from error
        raise UserError(f"{key} changed while {self.name} was being fetched. Start again.")


def _client(url: str) -> Any:
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise UserError(f"Reading {url} needs boto3: pip install boto3") from None
    try:
        return boto3.client("s3", config=Config(connect_timeout=10, retries={"mode": "standard"}))
    except Exception as error:
        raise _failure(url, error) from error


def _etags(client: Any, url: str, bucket: str, path: str) -> dict[str, str]:
    from botocore import exceptions

    try:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=path)
        objects = [entry for page in pages for entry in page.get("Contents", [])]
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise _failure(url, error) from error
    etags = {entry["Key"].removeprefix(path): entry["ETag"] for entry in objects}
    if not etags:
        raise UserError(f"There is nothing under {url}. Check the prefix.")
    # A key is any text, and must not lead out of the cache.
    return {name: tag for name, tag in etags.items() if not {"", ".", ".."} & set(name.split("/"))}


def _failure(url: str, error: Exception) -> _Unavailable:
    return _Unavailable(
        f"Cannot fetch {url}: {str(error).rstrip('.')}. Check the bucket's name, the credentials "
        "(AWS_ACCESS_KEY_ID, AWS_PROFILE or the machine's role) and, for another store than "
        "Amazon's, AWS_ENDPOINT_URL."
    )
