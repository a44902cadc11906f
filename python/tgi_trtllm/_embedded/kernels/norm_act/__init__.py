"""The elementwise work between matmuls: add and RMSNorm, and GLUs."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.norm_act import reference

materialize = dispatch(reference.materialize)
add_normed = dispatch(reference.add_normed)
