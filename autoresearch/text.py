"""Keeps text from kernels and users harmless, and counts in words."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_ERROR = 300


def printable(text: str) -> str:
    """Text from a kernel or a user, with nothing left that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, most: int) -> str:
    """On one line."""
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 3] + "..."


def one_line(text: str, most: int) -> str:
    return clipped(printable(text), most)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def in_one_line(error: BaseException) -> str:
    """Its first line, and those that this leads up to."""
    told = re.match(r"(.*:\s*\n\s*)*.*", str(error).strip())
    assert told is not None
    return f"{type(error).__name__}: {' '.join(told[0].split())[:_LONGEST_ERROR]}"
