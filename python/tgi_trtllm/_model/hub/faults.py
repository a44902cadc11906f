"""Which of the Hub's failures pass, and what the others mean."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tgi_trtllm._errors import UserError

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = {429: 320, 408: 20, 500: 20, 502: 20, 503: 20, 504: 20}
"""By status. The Hub's rate limits start afresh every five minutes."""
_PATIENCE_WITH_A_COPY = 2
_T = TypeVar("_T")


def retry(call: Callable[[], _T], *, has_copy: bool = False) -> _T:
    """Waits out a passing fault as long as the Hub says, or briefly if the cache can stand in."""
    started, backoff = time.monotonic(), 1
    while True:
        try:
            return call()
        except Exception as error:
            response = _response(error)
            if response is None or response.status_code not in _PATIENCE_SECONDS:
                raise
            wait = max(_stated_wait(response), backoff)
            most = _PATIENCE_WITH_A_COPY if has_copy else _PATIENCE_SECONDS[response.status_code]
            if time.monotonic() + wait - started > most:
                raise
            logger.warning("The Hub answered %d. Trying again in %d s", response.status_code, wait)
        time.sleep(wait)
        backoff *= 2


def describe(error: Exception) -> str:
    if (response := _response(error)) is not None:
        return f"the Hub answers with status {response.status_code}"
    return f"the Hub cannot be reached ({first_line(error)})"


def refusal(repo_id: str, revision: str | None, error: Exception) -> UserError | None:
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
    status = getattr(_response(error), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 404):
        return UserError(
            f"{repo_id} is not a folder, and the Hub offers no such model. Check the spelling; "
            "for a private model, set HF_TOKEN to a token that may read it."
        )
    if status == 403:
        return UserError(
            f"The Hub, or a proxy before it, forbids access to {repo_id} (status 403). Check that "
            "HF_TOKEN may read it."
        )
    return None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _response(error: Exception) -> Any:
    """A download reports the Hub's answer as the cause of a miss in the cache."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response for response in responses if response is not None), None)


def _stated_wait(response: Any) -> int:
    """Seconds, from `Retry-After` or from the `RateLimit` header of a limit that is used up."""
    found = re.fullmatch(r"(\d+)", response.headers.get("retry-after", "")) or re.search(
        r"\br=0;\s*t=(\d+)", response.headers.get("ratelimit", "")
    )
    return int(found[1]) if found else 0
