"""Gathers cache entries, which lie in hundreds of pieces, into rows that one copy can move."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.staging import reference

stage = dispatch(reference.stage)
