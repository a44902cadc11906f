"""TGI's flags that have no counterpart here, so that its command lines still parse."""

import os
from collections.abc import Mapping
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._options import Flag, flag_name

_ONE_PROCESS = "there are no shard processes to connect"
_CHUNKED = "new prompts join the running batch at every step"
_NO_WATERMARK = "requests for a watermark are refused"
_NO_TUNNEL = "there is no tunnel; run ngrok beside the server"
_KERNELS = "the backend chooses its kernels"
_ROPE = "Set rope_scaling in the model's config.json instead."

IGNORED = {
    "disable_custom_kernels": _KERNELS,
    "disable_grammar_support": "grammars cost nothing until a request uses one",
    "enable_prefill_logprobs": "a request asks for them; an engine needs the flag in build-engine",
    "env": "GET /info tells the version and the backend",
    "executor_worker": "the Executor runs inside this process",
    "master_addr": _ONE_PROCESS,
    "master_port": _ONE_PROCESS,
    "max_waiting_tokens": _CHUNKED,
    "ngrok": _NO_TUNNEL,
    "ngrok_authtoken": _NO_TUNNEL,
    "ngrok_edge": _NO_TUNNEL,
    "shard_uds_path": _ONE_PROCESS,
    "usage_stats": "nothing is ever reported",
    "waiting_served_ratio": _CHUNKED,
    "watermark_delta": _NO_WATERMARK,
    "watermark_gamma": _NO_WATERMARK,
}
IGNORED_VARIABLES = {
    "ATTENTION": _KERNELS,
    "TGI_WIGGLE_ROOM": "--cuda-memory-fraction sizes the cache",
}
REFUSED = {
    "rope_factor": _ROPE,
    "rope_scaling": _ROPE,
    "weights_cache_override": "Give the folder as --model-id, or use --huggingface-hub-cache.",
}
_SWITCHES = (
    "disable_custom_kernels",
    "disable_grammar_support",
    "enable_prefill_logprobs",
    "ngrok",
)


def _flag(name: str) -> Flag:
    if name == "env":
        return Flag("", name=name, type=bool, default=False, aliases=["-e"], reads_variable=False)
    if name in _SWITCHES:
        return Flag("", name=name, type=bool, default=False)
    return Flag("", name=name)


TGI_FLAGS = {name: _flag(name) for name in IGNORED | REFUSED}


def tgi_notes(values: Mapping[str, Any]) -> list[str]:
    """One log line for each setting that means nothing here, without its value: some are keys."""
    for name, hint in REFUSED.items():
        if values[name]:
            raise UserError(
                f"{flag_name(name)} ({name.upper()}) would change the answers, and is not "
                f"supported. {hint}"
            )
    ignored = {flag_name(name): why for name, why in IGNORED.items() if values[name]}
    ignored |= {name: why for name, why in IGNORED_VARIABLES.items() if os.environ.get(name)}
    return [f"Ignoring {name}: {why}" for name, why in ignored.items()]
