"""Describes the public surface of whichever tgi-trtllm is on the path, as plain data."""

import dataclasses
import enum
import inspect
import re
import typing
from importlib import import_module

MODULES = (
    "tgi_trtllm",
    "tgi_trtllm.ray_data",
    "tgi_trtllm_client",
    "tgi_trtllm_client.client",
    "tgi_trtllm_client.errors",
    "tgi_trtllm_client.types",
)
REQUIRED = "<required>"
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")

_TGI = {"inputs": "One", "parameters": {"max_new_tokens": 2, "details": True}}
_CHAT = {"model": "tgi", "messages": [{"role": "user", "content": "One"}], "max_tokens": 2}
_TRITON = {"text_input": "One", "max_tokens": 2}
_PAGES = """
    / /health /ping /health/ready /health/live /info /metrics /docs/ /api-doc/openapi.json
    /v1/models /v1/models/HuggingFaceTB/SmolLM2-135M-Instruct /v2 /v2/health/live /v2/health/ready
    /v2/models/ensemble/ready /v2/models/ensemble/versions/1/ready
"""
ROUTES = {f"GET {path}": None for path in _PAGES.split()} | {
    "POST /": _TGI,
    "POST /generate": _TGI,
    "POST /generate_stream": _TGI,
    "POST /tokenize": _TGI,
    "POST /chat_tokenize": _CHAT,
    "POST /invocations": _TGI,
    "POST /v1/chat/completions": _CHAT,
    "POST /v1/completions": {"prompt": "One", "max_tokens": 2},
    "POST /v1/responses": {"input": "One", "max_output_tokens": 16},
    "POST /v1/messages": _CHAT,
    "POST /v1/messages/count_tokens": _CHAT,
    "POST /v2/models/ensemble/generate": _TRITON,
    "POST /v2/models/ensemble/generate_stream": _TRITON,
    "POST /v2/models/ensemble/versions/1/generate": _TRITON,
    "POST /v2/models/ensemble/versions/1/generate_stream": _TRITON,
}


def python_objects():
    """Every public class and function by its dotted name, and every public member of a class."""
    found = {}
    for name in MODULES:
        module = import_module(name)
        for member in getattr(module, "__all__", dir(module)):
            value = getattr(module, member)
            if not member.startswith("_") and _is_ours(value):
                found[f"{name}.{member}"] = value
    # These have no public name, but `capture` returns them.
    result = found["tgi_trtllm.capture()"] = _hint(found["tgi_trtllm.capture"], "return")
    for field in ("samples", "skipped"):
        found[f"tgi_trtllm.capture().{field}[]"] = typing.get_args(_hint(result, field))[0]
    for name, owner in list(found.items()):
        for member in dir(owner) if inspect.isclass(owner) else ():
            value = getattr(owner, member, None)
            is_public = not member.startswith("_") or member in _PROTOCOLS
            if is_public and (isinstance(value, property) or _is_ours(value)):
                found[f"{name}.{member}"] = value
    return found


def describe(value):
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, enum.Enum)):
        return {}
    facts = _signature(value)
    if dataclasses.is_dataclass(value):
        facts["fields"] = [field.name for field in dataclasses.fields(value)]
        facts["frozen"] = value.__dataclass_params__.frozen
    if inspect.isclass(value) and issubclass(value, Exception):
        facts["bases"] = [base.__name__ for base in value.__mro__[1:-3]]
    if inspect.isfunction(value):
        facts["coroutine"] = inspect.iscoroutinefunction(value)
    return facts


def commands():
    """{command: {flag or <position>: what it takes, and the variables that set it}}."""
    from tgi_trtllm._cli.app import app

    if not hasattr(app, "commands"):  # 0.1.0's was typer's, which holds a click group.
        app = import_module("typer.main").get_group(app)
    return {name: _flags(command) for name, command in {"": app, **app.commands}.items()}


def answer(server, route):
    method, path = route.split()
    response = server.http.request(method, path, json=ROUTES[route])
    kind = response.headers.get("content-type", "").partition(";")[0]
    has_fields = kind == "application/json" and "openapi" not in path
    return {
        "status": response.status_code,
        "type": kind,
        "headers": sorted(name for name in response.headers if name.startswith("x-")),
        "fields": sorted(paths_in(response.json())) if has_fields else [],
    }


def request_fields(server):
    """{path: the names of the fields, at any depth, that OpenAPI lists for its request}."""
    api = server.http.get("/api-doc/openapi.json").json()

    def names(node, seen):
        if isinstance(node, dict) and (reference := node.get("$ref")) and reference not in seen:
            seen.add(reference)
            yield from names(api["components"]["schemas"][reference.rpartition("/")[2]], seen)
        if isinstance(node, dict):
            yield from node.get("properties", ())
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            yield from names(child, seen)

    return {
        path: sorted(set(names(methods["post"]["requestBody"], set())))
        for path, methods in api["paths"].items()
        if "post" in methods
    }


def metrics(server):
    """{name: type}, once a request has succeeded and another has failed."""
    for inputs in ("One", ""):
        server.http.post("/generate", json=_TGI | {"inputs": inputs})
    return dict(sorted(re.findall(r"(?m)^# TYPE (\S+) (\S+)", server.http.get("/metrics").text)))


def paths_in(value, path=""):
    """The places in a JSON value, such as `.choices[].text`."""
    if isinstance(value, dict):
        inner = (paths_in(item, f"{path}.{name}") for name, item in value.items())
    else:
        inner = (paths_in(item, f"{path}[]") for item in value) if isinstance(value, list) else ()
    return {path}.union(*inner) - {""}


def _is_ours(value):
    home = getattr(value, "__module__", None)
    return not inspect.ismodule(value) and str(home).startswith("tgi_trtllm")


def _hint(owner, name):
    return typing.get_type_hints(owner)[name]


def _signature(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # An exception that takes what `Exception` does.
        return {}
    facts = {"positional": [], "defaults": {}}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            facts |= _further_keywords(value, parameter)
        elif parameter.name != "self":
            default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
            facts["defaults"][parameter.name] = default
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["positional"].append(parameter.name)
    return facts


def _further_keywords(value, parameter):
    """The keys of `**options: Unpack[Options]`."""
    if not (unpacked := re.search(r"Unpack\[(?:\w+\.)*(\w+)\]", str(parameter.annotation))):
        return {"any_keyword": True}
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    return {"options": list(function.__globals__[unpacked[1]].__annotations__)}


def _flags(command):
    flags, positions = {}, 0
    for parameter in command.params:
        variables = parameter.envvar or []
        facts = {
            "takes_value": not getattr(parameter, "is_flag", False),
            "required": parameter.required,
            "variables": [variables] if isinstance(variables, str) else list(variables),
        }
        if parameter.param_type_name == "argument":
            flags[f"<{(positions := positions + 1)}>"] = facts
        else:
            flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
    return flags
