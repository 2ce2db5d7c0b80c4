"""Checks as JUnit XML, which CI services display."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from .comparison import Check


def junit_xml(name: str, checks: Sequence[Check]) -> bytes:
    failures = sum(not check.passed for check in checks)
    root = ElementTree.Element("testsuites")
    counts = {"tests": str(len(checks)), "failures": str(failures), "errors": "0"}
    suite = ElementTree.SubElement(root, "testsuite", counts, name=f"trimtab verify {name}")
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=f"trimtab.{name}", name=_printable(check.name))
        message = _printable(check.message)
        attributes = {} if check.passed else {"message": message.splitlines()[0]}
        ElementTree.SubElement(case, "system-out" if check.passed else "failure", attributes).text = message
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _printable(text: str) -> str:
    """XML cannot hold control characters, and a signal's name or a compiler's message may."""
    return "".join(c if c.isprintable() or c == "\n" else f"<U+{ord(c):04X}>" for c in text)
