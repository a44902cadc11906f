"""The two clients, where `text_generation.client` has them."""

from ._asyncio import AsyncClient
from ._blocking import Client

__all__ = ["AsyncClient", "Client"]
