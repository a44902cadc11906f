"""A backend with no model: it repeats the prompt's tokens, to measure everything in front of it."""

from tgi_trtllm._backends.record import Backend
from tgi_trtllm._backends.synthetic.backend import IGNORED_FLAGS, SUPPORTED_FLAGS

BACKEND = Backend(
    name="synthetic",
    devices=(),
    model_kinds=("checkpoint", "engine"),
    supported_flags=SUPPORTED_FLAGS,
    ignored_flags=IGNORED_FLAGS,
)
