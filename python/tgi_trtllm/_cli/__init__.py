"""The `tgi-trtllm` command. A command's module imports heavy packages only when it runs."""

from tgi_trtllm._cli.app import main

__all__ = ["main"]
