"""Keeps text as text in a spreadsheet, with an apostrophe in front that can be taken off again."""

import re

from tgi_trtllm._jobs.files.row import Cell

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,10})(\.\d{0,3}[1-9])?")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(e[+-]?\d+)?")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet turns into another number, a date, a time or a truth value.
_LOOKALIKE = re.compile(
    rf"(?=\D*\d)([\d\s.,:/%$€£()-]+(e[+-]?\d+|[ap]m)?|[\d\s./-]*{_MONTH}[\d\s,./-]*)|true|false",
    re.IGNORECASE,
)
_LONGEST_LOOKALIKE = 64


def escape(text: str) -> str:
    """Any reader gets an answer back by removing one leading apostrophe, if there is one."""
    if not isinstance(text, Cell):
        return "'" + text if text.startswith("'") or _is_misread(text) else text
    # It was a cell before, so what looks like a number or a date is meant as one.
    is_formula = _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text.strip())
    return "'" + text if (is_formula and _is_misread(text)) or _is_escaped(text) else text


def unescape(cell: str) -> str:
    """Text that had been escaped is known to be text, and so is no `Cell`."""
    return cell[1:] if _is_escaped(cell) else Cell(cell)


def _is_escaped(cell: str) -> bool:
    """False for `'Tis`, which `escape` passes through from a CSV file and never makes."""
    return cell.startswith("''") or (cell.startswith("'") and _is_misread(cell[1:]))


def _is_misread(text: str) -> bool:
    bare = text.strip()
    if _PLAIN_NUMBER.fullmatch(bare):
        return False
    is_short = len(bare) <= _LONGEST_LOOKALIKE
    return bool(_FORMULA.match(text) or (is_short and _LOOKALIKE.fullmatch(bare)))
