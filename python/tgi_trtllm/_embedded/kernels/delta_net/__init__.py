"""Gated DeltaNet, from its projections to its gated norm. See also `RecurrentStates`."""

from tgi_trtllm._embedded.kernels.delta_net import reference
from tgi_trtllm._embedded.kernels.dispatch import dispatch

gated_delta_net = dispatch(reference.gated_delta_net)
