"""What a call can raise. The names that `text-generation` has mean the same here."""


class Error(Exception):
    """The base of every error in this package."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        """The HTTP status, if the server answered with an error status."""


class ValidationError(Error):
    """The request is invalid, too long, or asks for what the backend cannot do."""


class GenerationError(Error):
    """The backend failed this request."""


class OverloadedError(Error):
    """The server was full on every attempt."""


class IncompleteGenerationError(Error):
    """The answer ended before its last event."""


class BadRequestError(Error):
    """Status 400 with no more precise cause."""


class NotFoundError(Error):
    """Status 404: check the base URL."""


class RateLimitExceededError(Error):
    """Status 429 from a proxy, on every attempt."""


class ShardNotReadyError(Error):
    """Status 403 or 424 with no more precise cause."""


class ShardTimeoutError(Error):
    """Status 504 from a proxy."""


class UnknownError(Error):
    """Any other error, or an answer that this client cannot read."""


class AuthenticationError(UnknownError):
    """The API key is missing or wrong."""


class UnavailableError(UnknownError):
    """The server is starting or stopping, or its backend has died."""


class ConnectionFailedError(Error, ConnectionError):
    """The server could not be reached, or the connection broke before an answer began."""


class RequestTimeoutError(Error, TimeoutError):
    """The server sent nothing for `timeout` seconds."""


_BY_TYPE: dict[str, type[Error]] = {
    "validation": ValidationError,
    "template_error": ValidationError,
    "generation": GenerationError,
    "incomplete_generation": IncompleteGenerationError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
}
_BY_STATUS: dict[int, type[Error]] = {
    400: BadRequestError,
    401: AuthenticationError,
    403: ShardNotReadyError,
    404: NotFoundError,
    424: ShardNotReadyError,
    429: RateLimitExceededError,
    503: UnavailableError,
    504: ShardTimeoutError,
}


def parse_error(status_code: int, payload: object) -> Error:
    """The error for a body in TGI's shape or OpenAI's, or in a proxy's plain text."""
    body = payload if isinstance(payload, dict) else {}
    message = body.get("error", payload)
    if isinstance(message, dict):
        message = message.get("message", message)
    kind = _BY_TYPE.get(str(body.get("error_type"))) or _BY_STATUS.get(status_code, UnknownError)
    return kind(str(message or f"HTTP {status_code}"), status_code if status_code >= 300 else None)
