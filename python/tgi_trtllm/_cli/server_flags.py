"""The flags that only a server has. Most are declared in the router, beside their defaults."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from tgi_trtllm import _native
from tgi_trtllm._cli.sampling_defaults import SamplingDefaults
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import Flag, checked, flags_of
from tgi_trtllm._options.flag import ADAPTERS, json_object
from tgi_trtllm._options.watchdog import CPU_WATCHDOG_SECONDS

_DEFAULTS = "Defaults for requests"
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, list)}


def _router_flags(struct: str) -> dict[str, Flag]:
    declared = _native.flags()[struct]
    return {flag["name"]: Flag(**flag | {"type": _TYPES[flag["type"]]}) for flag in declared}


def _parse_prometheus_port(text: str) -> int | str | None:
    # Kubernetes sets PROMETHEUS_PORT=tcp://... in each pod beside a service named "prometheus".
    if text.startswith("tcp://"):
        return None
    return int(text) if text.isdecimal() else text


@dataclass(frozen=True)
class _OtherFlags:
    """Those that are not fields of `ServerConfig` or `RequestLimits` in the router."""

    served_model_name: Annotated[
        str | None,
        Flag("The model's name in answers and `/v1/models`.", "Network", "NAME", "`--model-id`"),
    ] = None
    max_concurrent_requests: Annotated[
        int | None,
        Flag(
            "Sequences that may run or wait. Past this the answer is 429.",
            "Limits",
            default_text="by the backend's batch size",
        ),
    ] = None
    generation_config: Annotated[
        str,
        Flag(
            "Where sampling defaults come from: `auto` is the model's `generation_config.json`, a "
            "folder is the one in it, and `vllm` is none.",
            _DEFAULTS,
            "SOURCE",
        ),
    ] = "auto"
    override_generation_config: Annotated[
        str | None,
        Flag('Sampling defaults on top of those, such as `{"top_p": 0.9}`.', _DEFAULTS, "JSON"),
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None,
        Flag('Template variables, such as `{"enable_thinking": false}`.', _DEFAULTS, "JSON"),
    ] = None
    seed: Annotated[
        int | None,
        Flag(
            "Requests without a seed get the same seeds in every run. It has no variable.",
            _DEFAULTS,
            reads_variable=False,
            minimum=0,
            maximum=2**32 - 1,
        ),
    ] = None
    allow_runtime_lora_updating: Annotated[
        bool,
        Flag(
            "Let clients that have the API key load and unload adapters.",
            ADAPTERS,
            other_variables=["VLLM_ALLOW_RUNTIME_LORA_UPDATING"],
        ),
    ] = False
    json_output: Annotated[bool, Flag("Log in JSON, without progress bars.", "Telemetry")] = False


_SERVER = _router_flags("ServerConfig")
_SERVER["prometheus_port"] = replace(_SERVER["prometheus_port"], parse=_parse_prometheus_port)
_SERVER["watchdog_timeout"] = replace(
    _SERVER["watchdog_timeout"],
    default_text=f"{_SERVER['watchdog_timeout'].default:g}, or {CPU_WATCHDOG_SECONDS} on the CPU",
)
_REQUEST_LIMITS = _router_flags("RequestLimits")
SERVER_FLAGS = _SERVER | _REQUEST_LIMITS | flags_of(_OtherFlags)


@dataclass(frozen=True)
class ServerOptions:
    server: dict[str, Any]
    """For `_native.Server`."""
    router: dict[str, Any]
    """For `_native.Router`."""
    sampling_defaults: SamplingDefaults
    loads_adapters: bool


def server_options(values: Mapping[str, Any]) -> ServerOptions:
    """Reads `SERVER_FLAGS` from a command's values."""
    server = checked(_SERVER, values)
    if "api_key" not in server:
        _refuse_empty_key()
    server["hostname"] = server.get("hostname") or _default_hostname()
    origins = (part.strip() for text in server["cors_allow_origin"] for part in text.split(","))
    server["cors_allow_origin"] = [origin for origin in origins if origin]
    other = _OtherFlags(**checked(flags_of(_OtherFlags), values))
    if other.allow_runtime_lora_updating:
        _check_runtime_adapters(values)
    router = {
        "served_model_name": other.served_model_name,
        "served_model_aliases": values.get("served_model_aliases"),
        "chat_template_kwargs": _template_variables(other.default_chat_template_kwargs) or None,
        "seed": other.seed,
        "max_concurrent_requests": other.max_concurrent_requests,
        "limits": checked(_REQUEST_LIMITS, values),
    }
    router = {name: value for name, value in router.items() if value is not None}
    defaults = SamplingDefaults.of(other.generation_config, other.override_generation_config)
    return ServerOptions(server, router, defaults, other.allow_runtime_lora_updating)


def _check_runtime_adapters(values: Mapping[str, Any]) -> None:
    name = "--allow-runtime-lora-updating"
    if values.get("api_key") is None:
        raise UserError(f"{name} lets clients make the server read files, so it needs --api-key.")
    if not (values.get("enable_lora") or values.get("lora_adapters")):
        raise UserError(f"{name} needs --enable-lora or --lora-adapters.")


def _template_variables(text: str | None) -> dict[str, Any]:
    name = "--default-chat-template-kwargs"
    variables = json_object(name, text)
    if reserved := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise UserError(f"{name} cannot set `{min(reserved)}`, which is a field of each request.")
    return variables


def _refuse_empty_key() -> None:
    """An empty variable counts as unset elsewhere. Here it would start an open server."""
    for name in _SERVER["api_key"].variables:
        if name in os.environ:
            raise UserError(
                f"{name} is set, but empty. Give it the key, or unset it to serve without one."
            )


def _default_hostname() -> str:
    """Docker and Kubernetes put the machine's name in HOSTNAME, so only an address counts."""
    try:
        return str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return os.environ.get("TGI_TRTLLM_DEFAULT_HOSTNAME") or _SERVER["hostname"].default
