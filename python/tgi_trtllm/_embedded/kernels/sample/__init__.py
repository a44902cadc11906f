"""Sampling."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.sample import reference

sample = dispatch(reference.sample)
