"""Completes a packed step with what only the device knows: decodes' tokens and positions."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.prepare_inputs import reference

prepare_inputs = dispatch(reference.prepare_inputs)
