"""Attention over a paged cache of latents (MLA), and the write to that cache."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.mla import reference

store_latent = dispatch(reference.store_latent)
attend_latent = dispatch(reference.attend_latent)
