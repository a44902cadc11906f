"""LoRA: each row of a batch adds the low-rank update of its own adapter."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.lora import reference

add_low_rank = dispatch(reference.add_low_rank)
project_experts = dispatch(reference.project_experts)
