"""A mixture of experts: routing, and each token's experts.

An assignment is one choice of one token, numbered `token * top_k + rank`.
"""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.moe import reference

router_logits = dispatch(reference.router_logits)
route = dispatch(reference.route)
run_experts = dispatch(reference.run_experts)
