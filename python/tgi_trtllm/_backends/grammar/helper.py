"""The process that judges grammars. It reads a tokenizer and then grammars, one JSON value a line,
and answers each line with its fault or null."""

import json
import re
import resource
import sys

from tgi_trtllm._backends.grammar.regex import regex_fault
from tgi_trtllm._backends.grammar.schema import schema_fault
from tgi_trtllm._backends.grammar.xgrammar import Compiler

_MEMORY_BYTES = 8 << 30
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")
_LONGEST_MESSAGE = 300


def grammar_fault(compiler: Compiler, kind: str, source: str) -> str | None:
    try:
        # First, so that what follows reads only grammars that are well formed.
        compiler.compile(kind, source)
        return regex_fault(source) if kind == "regex" else schema_fault(json.loads(source))
    except Exception as error:  # C++ exceptions arrive as half a dozen Python types.
        reason = _LOG_PREFIX.sub("", str(error)).strip()[:_LONGEST_MESSAGE]
        return f"xgrammar cannot compile it: {reason}"


def main() -> None:
    def answer(fault: str | None) -> None:
        print(json.dumps(fault), flush=True)

    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    if most == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, most))
    try:
        compiler = Compiler(json.loads(sys.stdin.readline()))
    except Exception as error:
        return answer(f"{type(error).__name__}: {error}")
    answer(None)
    for line in sys.stdin:
        answer(grammar_fault(compiler, *json.loads(line)))


if __name__ == "__main__":
    main()
