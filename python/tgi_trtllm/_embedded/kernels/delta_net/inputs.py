"""What both delta-rule kernels do to their inputs. Earlier steps' inputs come from the ring."""

import triton
import triton.language as tl

from tgi_trtllm._embedded.kernels.delta_net import params

_L2_EPS = tl.constexpr(params.L2_EPS)


@triton.jit
def locate(own, ring, position, first_position, STRIDE, RING: tl.constexpr, WIDTH: tl.constexpr):
    """Where the inputs at these positions are. `own` points at those of `first_position`."""
    earlier = ring + tl.maximum(position, 0) % RING * WIDTH
    return tl.where(position >= first_position, own + (position - first_position) * STRIDE, earlier)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + _L2_EPS)


@triton.jit
def log_decay(logit, decay_rate, decay_bias, head):
    x = logit.to(tl.float32) + tl.load(decay_bias + head)
    # Softplus. 1 + small would round away the slow decays that long memory depends on.
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -tl.load(decay_rate + head) * (tl.maximum(x, 0.0) + log1p)
