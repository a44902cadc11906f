"""RoPE as a pass of its own, for transformers' modules. Native layers rotate in `store_kv`."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.rope import reference

rotate = dispatch(reference.rotate)
