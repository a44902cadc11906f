"""The flags that only a server has. The router holds their defaults."""

import ipaddress
import os
from dataclasses import dataclass
from typing import Annotated, Any

from tgi_trtllm._cli.groups import Flag, FlagGroup
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import LARGEST_COUNT, flag_name

_PORTS = (0, 65535)

_NETWORK = (
    Flag(
        "hostname",
        str,
        "The address to listen on; 0.0.0.0 is every interface.  [default: 127.0.0.1]",
        metavar="ADDRESS",
        aliases=["--host"],
        reads_variable=False,
    ),
    Flag("port", int, "0 takes any free port.", 3000, aliases=["-p"], range=_PORTS),
    Flag(
        "api_key",
        str,
        "Require this bearer token.",
        metavar="KEY",
        aliases=["--auth-token"],
        other_variables=["AUTH_TOKEN"],
    ),
    Flag("cors_allow_origin", list[str], "An origin, or *. Repeatable.", metavar="ORIGIN"),
    Flag("served_model_name", str, "The model's name in answers.", metavar="NAME"),
)
_REQUEST_LIMITS = (
    Flag("max_best_of", int, "The largest n or best_of.  [default: 128]"),
    Flag("max_client_batch_size", int, "Prompts in one request.  [default: 1024]"),
    Flag("max_stop_sequences", int, "Stop strings in one request.  [default: 256]"),
    Flag("max_top_n_tokens", int, "Alternatives for each token.  [default: 20]"),
    Flag("validation_workers", int, "Large prompts tokenized at once.  [default: 2]"),
)
_LIMITS = (
    Flag("max_concurrent_requests", int, "Past this the answer is 429.  [default: by capacity]"),
    Flag("payload_limit", int, "The largest body.  [default: 16 MiB]", metavar="BYTES"),
    *_REQUEST_LIMITS,
)
_TIMEOUTS = (
    Flag(
        "graceful_termination_timeout",
        float,
        "For running requests after SIGTERM.  [default: 90]",
        aliases=["-g"],
    ),
    Flag("client_timeout", float, "For a client that stops sending or reading.  [default: 75]"),
    Flag(
        "watchdog_timeout",
        float,
        "For a backend that makes no progress; 0 is off.  [default: 60, or 600 on the CPU]",
    ),
)
_TELEMETRY = (
    Flag("json_output", bool, "Log in JSON.", False),
    Flag("prometheus_port", str, "Serve /metrics on this port too.", metavar="N"),
    Flag("otlp_endpoint", str, "Send traces to this collector.", metavar="URL"),
    Flag("otlp_service_name", str, "The service's name in traces.", metavar="NAME"),
)
_MAY_BE_ZERO = (
    "max_stop_sequences",
    "max_top_n_tokens",
    "graceful_termination_timeout",
    "watchdog_timeout",
)


@dataclass(frozen=True)
class ServerOptions:
    server: dict[str, Any]
    """For `_native.Server`."""
    router: dict[str, Any]
    """For `_native.Router`."""
    json_output: bool


def _server_options(json_output: bool, **values: Any) -> ServerOptions:
    for flag in (*_LIMITS, *_TIMEOUTS):
        _check_size(flag.name, values[flag.name])
    values["hostname"] = values["hostname"] or _default_hostname()
    values["prometheus_port"] = _prometheus_port(values["prometheus_port"])
    origins = (
        part.strip() for text in values["cors_allow_origin"] or () for part in text.split(",")
    )
    values["cors_allow_origin"] = [origin for origin in origins if origin]
    given = {name: value for name, value in values.items() if value is not None}
    limits = {flag.name: given.pop(flag.name) for flag in _REQUEST_LIMITS if flag.name in given}
    router = {
        name: given.pop(name, None) for name in ("served_model_name", "max_concurrent_requests")
    }
    return ServerOptions(given, {**router, "limits": limits}, json_output)


def _check_size(name: str, value: float | None) -> None:
    if value is None or 0 < value <= LARGEST_COUNT or (value == 0 and name in _MAY_BE_ZERO):
        return
    least = "0 or more" if name in _MAY_BE_ZERO else "more than 0"
    raise UserError(f"{flag_name(name)} must be {least}, up to {LARGEST_COUNT:,}, not {value}.")


def _default_hostname() -> str:
    """Docker and Kubernetes put the machine's name in HOSTNAME, so only an address counts."""
    try:
        return str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return os.environ.get("TGI_TRTLLM_DEFAULT_HOSTNAME") or "127.0.0.1"


def _prometheus_port(text: str | None) -> int | None:
    # Kubernetes sets PROMETHEUS_PORT=tcp://... in each pod beside a service named "prometheus".
    if text is None or text.startswith("tcp://"):
        return None
    if not (text.isdecimal() and int(text) <= _PORTS[1]):
        raise UserError(f"--prometheus-port must be a port from 0 to 65535, not {text!r}.")
    return int(text)


SERVER_SECTIONS = {
    "Network": _NETWORK,
    "Limits": _LIMITS,
    "Time-outs, in seconds": _TIMEOUTS,
    "Telemetry": _TELEMETRY,
}
ServerFlags = Annotated[ServerOptions, FlagGroup(SERVER_SECTIONS, _server_options)]
