"""Architectures with no definition here: transformers' modules, with our attention inside them.

A step's tokens go through the modules as one sequence with explicit positions. That is right only
if attention is all that connects them, which `attention_probe` and `self_check` show at start-up.
"""

from tgi_trtllm._errors import UserError


class Unservable(UserError):
    def __init__(self, model_type: object, reason: str, hint: str = "") -> None:
        hint = hint or "Try --backend llmapi, or another model."
        super().__init__(
            f"The embedded engine cannot serve this {model_type} model: {reason}. {hint}"
        )
