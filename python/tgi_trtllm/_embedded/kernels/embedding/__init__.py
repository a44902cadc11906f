"""Looks tokens up in a table, which may be quantized."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.embedding import reference

look_up = dispatch(reference.look_up)
