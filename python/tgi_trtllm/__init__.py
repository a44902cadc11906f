"""Serve large language models with TGI's and OpenAI's APIs."""
