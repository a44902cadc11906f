"""The process that prepares grammars. It reads a tokenizer and then grammars, one JSON value a
line, and answers each grammar with its fault, or with the kind and source to give xgrammar."""

import json
import re
import resource
import sys

from tgi_trtllm._backends.grammar.ebnf import schema_ebnf
from tgi_trtllm._backends.grammar.regex import regex_fault
from tgi_trtllm._backends.grammar.xgrammar import Compiler
from tgi_trtllm._schema import SchemaError

_MEMORY_BYTES = 8 << 30
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")
_LONGEST_MESSAGE = 300


def prepare(compiler: Compiler, kind: str, source: str) -> tuple[str, str] | str:
    try:
        if kind == "json_schema":
            kind, source = "ebnf", schema_ebnf(source)
        # First, so that what follows reads only grammars that are well formed.
        compiler.compile(kind, source)
        return (kind == "regex" and regex_fault(source)) or (kind, source)
    except SchemaError as error:
        return str(error)
    except Exception as error:  # C++ exceptions arrive as half a dozen Python types.
        reason = _LOG_PREFIX.sub("", str(error)).strip()[:_LONGEST_MESSAGE]
        return f"xgrammar cannot compile it: {reason}"


def main() -> None:
    def answer(value: object) -> None:
        print(json.dumps(value), flush=True)

    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    if most == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, most))
    try:
        compiler = Compiler(json.loads(sys.stdin.readline()))
    except Exception as error:
        return answer(f"{type(error).__name__}: {error}")
    answer(None)
    for line in sys.stdin:
        answer(prepare(compiler, *json.loads(line)))


if __name__ == "__main__":
    main()
