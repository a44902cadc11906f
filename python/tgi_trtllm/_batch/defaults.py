"""A job's sampling defaults, spelt as each route of OpenAI's batch format takes them."""

from collections.abc import Mapping
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.params import SamplingParams, sampling_params

CHAT, COMPLETIONS, RESPONSES = ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")

_CONSTRAINTS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
)
_NOT_IN_RESPONSES = (
    "n",
    "best_of",
    "logprobs",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "add_special_tokens",
    "truncate_prompt_tokens",
)


class RouteDefaults:
    def __init__(self, defaults: Mapping[str, Any]) -> None:
        """`defaults` holds fields of `SamplingParams`."""
        if sampling_params(defaults).prompt_logprobs is not False:
            raise UserError(
                "No route of OpenAI's batch format takes `prompt_logprobs`. Set `echo` and "
                f"`logprobs` in rows for {COMPLETIONS}."
            )
        unset = vars(SamplingParams())
        self._defaults = {
            name: value
            for name, value in defaults.items()
            if value is not None and value is not unset[name]
        }
        if isinstance(wanted := self._defaults.get("logprobs"), bool):
            del self._defaults["logprobs"]
            self._defaults |= {"logprobs": 0} if wanted else {}

    def apply(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """What the body sets wins. Raises `UserError` for a default that the route cannot take."""
        own = {name: value for name, value in body.items() if value is not None}
        defaults = {name: value for name, value in self._defaults.items() if name not in own}
        text = own.get("text", {})
        # An answer has one constraint, however it is spelt.
        if any(name in own for name in _CONSTRAINTS) or (
            isinstance(text, dict) and text.get("format")
        ):
            defaults = {name: value for name, value in defaults.items() if name not in _CONSTRAINTS}
        if route == CHAT and "logprobs" in defaults:
            defaults |= {"logprobs": True, "top_logprobs": defaults["logprobs"]}
        if route == RESPONSES:
            defaults = _for_responses(defaults)
            if isinstance(text, dict) and "text" in defaults:
                own["text"] = text | defaults["text"]
        return {**body, **defaults, **own}


def _for_responses(defaults: dict[str, Any]) -> dict[str, Any]:
    for name in _NOT_IN_RESPONSES:
        asks_nothing = (name, defaults.get(name)) in [
            ("n", 1),
            ("best_of", 1),
            ("add_special_tokens", False),
        ]
        if name in defaults and not asks_nothing:
            raise UserError(
                f"{RESPONSES} has no `{name}`. Move it from --sampling-params to the other rows, "
                f"or send this one to {CHAT}."
            )
    if "max_tokens" in defaults:
        defaults["max_output_tokens"] = defaults.pop("max_tokens")
    if (format := defaults.pop("response_format", None)) is not None:
        # Chat nests the schema's name and content, and Responses does not.
        nested = format.get("json_schema") if isinstance(format, dict) else None
        if isinstance(nested, dict) and "schema" in nested:
            format = {"type": format.get("type"), **nested}
        defaults["text"] = {"format": format}
    return defaults
