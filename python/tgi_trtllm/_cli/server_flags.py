"""The flags that only a server has. Most are declared in the router, beside their defaults."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from tgi_trtllm import _native
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import Flag, checked, flags_of
from tgi_trtllm._options.watchdog import CPU_WATCHDOG_SECONDS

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


def server_options(values: Mapping[str, Any]) -> ServerOptions:
    """Reads `SERVER_FLAGS` from a command's values."""
    server = checked(_SERVER, values)
    if "api_key" not in server:
        _refuse_empty_key()
    server["hostname"] = server.get("hostname") or _default_hostname()
    origins = (part.strip() for text in server["cors_allow_origin"] for part in text.split(","))
    server["cors_allow_origin"] = [origin for origin in origins if origin]
    other = _OtherFlags(**checked(flags_of(_OtherFlags), values))
    router = {
        "served_model_name": other.served_model_name,
        "max_concurrent_requests": other.max_concurrent_requests,
        "limits": checked(_REQUEST_LIMITS, values),
    }
    return ServerOptions(server, router)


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
