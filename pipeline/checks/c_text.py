"""Reads C without regard to its comments and layout."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

TABLE = re.compile(r"\b(\w+)\s*\[\s*\d+\s*\][\w\s]*=\s*\{([^{}]*)\}")
_COMMENT_STRING_OR_SPLICE = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|\\\r?\n', re.DOTALL)
_STATEMENT = re.compile(r"^[ \t]*#.*|[{}]|(?:(?!^[ \t]*#)[^;{}])+", re.MULTILINE)


class Statement(NamedTuple):
    """A directive, a brace, or what lies between those and semicolons."""

    start: int  # in the file
    text: str

    @property
    def tokens(self) -> str:
        """The same for every layout, including one that splits a long string."""
        return self.text.replace(" ", "").replace('""', "")


def blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def code_of(source: str) -> str:
    """With spaces in place of comments and line splices, so that positions stay as they were."""
    return _COMMENT_STRING_OR_SPLICE.sub(lambda match: match[0] if match[0].startswith('"') else blank(match), source)


def comments_of(source: str) -> Iterator[re.Match[str]]:
    return (match for match in _COMMENT_STRING_OR_SPLICE.finditer(source) if match[0].startswith("/"))


def statements_of(code: str) -> Iterator[Statement]:
    for match in _STATEMENT.finditer(code):
        if words := match[0].split():
            yield Statement(match.end() - len(match[0].lstrip()), " ".join(words))


def value_of(literal: str) -> float:
    """Of a number as C reads it, with or without a sign and a suffix."""
    digits = literal.lower().rstrip("ul")
    if "x" in digits:
        return int(digits, 16)
    return int(digits, 8) if re.fullmatch(r"[-+]?0[0-7]+", digits) else float(digits.rstrip("f"))
