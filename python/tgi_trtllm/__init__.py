"""Serve large language models with TGI's and OpenAI's APIs."""

__version__ = "0.1.0"
