"""Causal attention over the paged KV cache, and the write to that cache."""

from tgi_trtllm._embedded.kernels.attention import reference
from tgi_trtllm._embedded.kernels.dispatch import dispatch

store_kv = dispatch(reference.store_kv)
attend = dispatch(reference.attend)
