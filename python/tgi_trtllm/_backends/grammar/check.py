"""The server's end of the check."""

import contextlib
import hashlib
import json
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tgi_trtllm._backends.grammar.xgrammar import describe_tokenizer
from tgi_trtllm._contract import Grammar

COMPILE_SECONDS = 10.0
_START_SECONDS = 120.0
_VERDICTS_KEPT = 4096
_CHARACTERS_KEPT = 64 << 20


class XGrammarCheck:
    """A `GrammarCheck`. It works in a helper process, started on first use, because a grammar can
    crash xgrammar or keep it busy for hours."""

    def __init__(self, tokenizer_json: str, eos_token_ids: Sequence[int], vocab_size: int) -> None:
        self.tokenizer = describe_tokenizer(tokenizer_json, eos_token_ids, vocab_size)
        self._verdicts: dict[bytes, Grammar | str] = {}
        self._characters = 0
        self._helper: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> "XGrammarCheck":
        return self

    def __exit__(self, *error: object) -> None:
        # Without the lock: this is what ends a check that is under way.
        if helper := self._helper:
            helper.kill()
        with self._lock:
            self._stop_helper()

    def __call__(self, grammar: Grammar) -> Grammar | str:
        key = hashlib.sha256(f"{grammar.kind} {grammar.source}".encode()).digest()
        # A known grammar does not wait behind a new one.
        with contextlib.suppress(KeyError):
            return self._verdicts[key]
        with self._lock:
            if key not in self._verdicts:
                try:
                    verdict = self._judge(grammar)
                except (OSError, EOFError) as error:
                    self._stop_helper()
                    if isinstance(error, TimeoutError):
                        return f"xgrammar takes more than {COMPILE_SECONDS:g} s to compile it"
                    return "xgrammar crashes on it, or runs out of memory"
                while len(self._verdicts) == _VERDICTS_KEPT or self._characters > _CHARACTERS_KEPT:
                    self._characters -= _size(self._verdicts.pop(next(iter(self._verdicts))))
                self._verdicts[key] = verdict
                self._characters += _size(verdict)
            return self._verdicts[key]

    def _judge(self, grammar: Grammar) -> Grammar | str:
        if self._helper is None or self._helper.poll() is not None:
            self._stop_helper()
            self._helper = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.helper"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # xgrammar's warnings quote the grammar, which is a client's text.
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            if fault := _ask(self._helper, self.tokenizer, _START_SECONDS):
                self._stop_helper()
                raise RuntimeError(f"grammars cannot be checked: {fault}")
        answer = _ask(self._helper, [grammar.kind, grammar.source], COMPILE_SECONDS)
        return answer if isinstance(answer, str) else Grammar(*answer)

    def _stop_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper is not None:
            helper.kill()
            helper.communicate()


def _size(verdict: Grammar | str) -> int:
    return len(verdict if isinstance(verdict, str) else verdict.source)


def _ask(helper: "subprocess.Popen[bytes]", message: Any, seconds: float) -> Any:
    assert helper.stdin and helper.stdout
    helper.stdin.write(json.dumps(message).encode() + b"\n")
    helper.stdin.flush()
    # Not `select`, which fails on the high descriptors of a busy server.
    answered = select.poll()
    answered.register(helper.stdout, select.POLLIN)
    if not answered.poll(seconds * 1000):
        raise TimeoutError
    line = helper.stdout.readline()
    if not line:
        raise EOFError
    return json.loads(line)
