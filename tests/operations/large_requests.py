"""Chat requests that are large in one way each."""

import json

from tests.operations.routes import CHAT


def long_prompt(tokens):
    return CHAT.body(1, " the ferry leaves at dawn every single day" * (tokens // 8))


def many_turns(turns):
    exchange = [
        {"role": "user", "content": "When does the ferry leave, and from which pier?"},
        {"role": "assistant", "content": "At dawn, from the second pier."},
    ]
    return CHAT.body(1, messages=[*exchange * turns, exchange[0]])


def schema(properties):
    field = {"type": "string", "description": "What the harbour master needs to know."}
    return {"type": "object", "properties": {f"field_{n}": field for n in range(properties)}}


def many_tools(count):
    functions = ({"name": f"tool_{n}", "parameters": schema(5)} for n in range(count))
    return CHAT.body(1, tools=[{"type": "function", "function": each} for each in functions])


def many_arguments(values):
    """Two earlier tool calls, with so many values between them."""
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [0] * (values // 2)})}}
    return CHAT.body(1, messages=[{"role": "assistant", "tool_calls": [call, call]}])


def large_schema(properties):
    return with_schema(schema(properties))


def chained_schema(links, by_anchor=False):
    """Arrays of arrays, and so on, each defined by a reference to the next."""
    prefix = "#" if by_anchor else "#/$defs/"
    definitions = {f"d{n}": {"items": {"$ref": f"{prefix}d{n + 1}"}} for n in range(links)}
    definitions[f"d{links}"] = {"type": "string"}
    if by_anchor:
        definitions = {name: {"$anchor": name, **each} for name, each in definitions.items()}
    return {"$defs": dict(reversed(definitions.items())), "$ref": f"{prefix}d0"}


def with_schema(wanted):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": wanted}}
    return CHAT.body(1, response_format=wanted, ignore_eos=False)


def many_stop_strings(count):
    return CHAT.body(1, stop=[f"{n} bottles of ginger beer " * 40 for n in range(count)])


def long_answer(tokens):
    return CHAT.body(tokens, stop=["never said"])
