"""A typed client for tgi-trtllm, which takes the place of the `text-generation` package."""

from . import errors, types
from ._images import data_url
from .client import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "data_url", "errors", "types"]
__version__ = "0.1.0"
