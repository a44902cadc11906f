"""Regular expressions that xgrammar compiles, but to something else."""

import re
from collections.abc import Iterator

_ESCAPE = r"\\(?:u\{[0-9a-fA-F]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
# A class, an escape or one character.
_ATOM = re.compile(rf"\[(?:\\.|[^\]\\])*\]|{_ESCAPE}|.", re.DOTALL)
# It reads any other escaped letter or digit as the bare character.
_KNOWN_ESCAPES = set("dDwWsSnrtfvuxa")
_CLASS_SYNTAX = ("[:", "&&", "--", "~~")


def regex_fault(pattern: str) -> str | None:
    for escape in re.findall(_ESCAPE, pattern, re.DOTALL):
        if escape[1].isascii() and escape[1].isalnum() and escape[1] not in _KNOWN_ESCAPES:
            return f"xgrammar does not know the escape {escape}"
    for atom in _ATOM.findall(pattern):
        if not atom.startswith("["):
            continue
        if any(syntax in re.sub(r"\\.", "_", atom[1:]) for syntax in _CLASS_SYNTAX):
            return f"xgrammar has no POSIX classes or set operations, as in {atom}"
        if atom.startswith("[^") and any(point > 0x7F for point in _code_points(atom)):
            return f"xgrammar can exclude only ASCII characters, not those of {atom}"
    return None


def _code_points(atom: str) -> Iterator[int]:
    yield from map(ord, atom)
    for escape in re.findall(_ESCAPE, atom, re.DOTALL):
        if escape[1] in "ux" and len(escape) > 2:
            yield int(escape[2:].strip("{}"), 16)
