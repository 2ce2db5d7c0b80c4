"""Users' names as C identifiers."""

from __future__ import annotations

import re


def identifier(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))[:40].strip("_")


class Namer:
    """Hands out identifiers that are each used once."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)

    def __call__(self, wanted: str) -> str:
        name, copies = wanted, 1
        while name in self._taken:
            copies += 1
            name = f"{wanted}_{copies}"
        self._taken.add(name)
        return name
