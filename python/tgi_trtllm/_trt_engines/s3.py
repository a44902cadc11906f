"""An s3:// prefix, whose objects are fetched once.

boto3 finds the credentials and the endpoint (AWS_ENDPOINT_URL) as every AWS tool does.
"""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.hub import matching
from tgi_trtllm._scratch import cache_folder, digest, exclusive_scratch

logger = logging.getLogger(__name__)

SCHEME = "s3://"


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
    folder: None = None

    def files(self, patterns: Iterable[str]) -> list[str]:
        return matching(self.etags, patterns)

    def fetch(self, patterns: Iterable[str]) -> Path:
        """The folder is named after the listing, so files of two uploads never mix in it."""
        snapshot = self.cache / digest(self.etags)[:16]
        names = self.files(patterns)
        if all((snapshot / name).exists() for name in names):
            return snapshot
        with exclusive_scratch(self.cache / "downloading") as scratch:
            for name in names:
                if not (snapshot / name).exists():
                    self._download(name, scratch / "object", snapshot / name)
            (scratch / "listing").write_text(json.dumps(self.etags))
            (scratch / "listing").replace(self.cache / "listing.json")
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

    @staticmethod
    def open(url: str) -> "Prefix":
        bucket, _, path = url.removeprefix(SCHEME).partition("/")
        path = f"{path.rstrip('/')}/" if path else ""
        client = _client(url)
        cache = cache_folder("s3") / digest([client.meta.endpoint_url, bucket, path])[:16]
        return Prefix(url, bucket, path, client, cache, _etags(client, url, bucket, path, cache))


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


def _etags(client: Any, url: str, bucket: str, path: str, cache: Path) -> dict[str, str]:
    from botocore import exceptions

    try:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=path)
        objects = [entry for page in pages for entry in page.get("Contents", [])]
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        unreachable = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
        if not (unreachable and (cache / "listing.json").exists()):
            raise _failure(url, error) from error
        logger.warning("Using the cached copy of %s: %s", url, error)
        return dict(json.loads((cache / "listing.json").read_text()))
    etags = {entry["Key"].removeprefix(path): entry["ETag"] for entry in objects}
    if not etags:
        raise UserError(f"There is nothing under {url}. Check the prefix.")
    # A key is any text, and must not lead out of the cache.
    return {name: tag for name, tag in etags.items() if not {"", ".", ".."} & set(name.split("/"))}


def _failure(url: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot fetch {url}: {str(error).rstrip('.')}. Check the bucket's name, the credentials "
        "(AWS_ACCESS_KEY_ID, AWS_PROFILE or the machine's role) and, for another store than "
        "Amazon's, AWS_ENDPOINT_URL."
    )
