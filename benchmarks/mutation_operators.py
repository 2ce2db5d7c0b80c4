"""Small random edits to C. Each operator lists every place where it applies, and knows nothing of any one model."""

import re
from typing import NamedTuple

COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
TABLE_BODY = re.compile(r"(?<== \{)[^{}]*(?=\};)")
NUMBER = re.compile(r"(?<![\w.])(0x[0-9A-F]+|\d+\.?\d*(?:e[-+]?\d+)?)(f|u|LL)?(?![\w.])")
ARGUMENT = r"(?:[^(),;\n]|\([^()\n]*\))+"
STATEMENT = r"^ *(?!const|for|static)[\w*(][^{}\n]*;$"
OPERATORS = {
    "comparison": [["<", "<=", ">", ">=", "==", "!="]],
    "arithmetic": [["+", "-", "*"], ["/", "*"], ["+=", "-=", "*=", "="], ["++", "--"]],
    "logic": [["&&", "||"], ["&", "|", "^"], ["|=", "&=", "^=", "="], ["<<", ">>"], ["<<=", ">>="]],
}
NAMES = [
    ["int16_t", "uint16_t", "int32_t", "uint32_t"],
    ["i", "j", "k"],
    ["low", "high"],
    ["break", "continue"],
]
ENDINGS = [["_min", "_max"], ["_minf", "_maxf"], ["_MIN", "_MAX"], ["_OK", "_SATURATED", "_INVALID_INPUT", "_OUTLIER"]]


class Edit(NamedTuple):
    start: int
    end: int
    text: str

    def applied(self, source):
        return source[: self.start] + self.text + source[self.end :]


def _blanked(pattern, source):
    return pattern.sub(lambda match: " " * len(match[0]), source)


def _numbers(text, offset=0):
    for match in NUMBER.finditer(text):
        digits, suffix = match[1], match[2] or ""
        if digits.startswith("0x") or digits.isdecimal():
            value = int(digits, 16 if digits.startswith("0x") else 10)
            others = {value + 1, abs(value - 1), 2 * value, value // 2} - {value}
        else:
            others = {float(f"{float(digits) * factor or 1.0:.8g}") for factor in (1.001, 0.9, 2)}
        yield [Edit(offset + match.start(), offset + match.end(), f"{other}{suffix}") for other in sorted(others)]


def _swaps(code, pattern, groups):
    for match in re.finditer(pattern, code):
        others = [other for group in groups if match[0] in group for other in group if other != match[0]]
        if others:
            yield [Edit(*match.span(), other) for other in others]


def _name_groups(code):
    """Names that a slip could exchange: those that differ only in a number, and those that are opposites."""
    words = sorted(set(re.findall(r"\b[A-Za-z_]\w*", code)))
    alike = {}
    for word in words:
        alike.setdefault(re.sub(r"_?\d+$", "", word), []).append(word)
    stems = [
        (word.removesuffix(e), endings) for word in words for endings in ENDINGS for e in endings if word.endswith(e)
    ]
    return [*NAMES, *alike.values(), *([stem + ending for ending in endings] for stem, endings in stems)]


def _rewrites(code, pattern, *templates):
    for match in re.finditer(pattern, code, re.MULTILINE):
        yield [Edit(*match.span(), match.expand(template)) for template in templates]


def sites(source):
    """By operator: for each place where it applies, the edits that it may make there."""
    with_tables = _blanked(COMMENT, source)
    code = _blanked(TABLE_BODY, with_tables)
    found = {
        "number": _numbers(code),
        "table entry": (e for body in TABLE_BODY.finditer(with_tables) for e in _numbers(body[0], body.start())),
        "documented value": (
            edits
            for line in re.finditer(r"^#define \w+ \d+ /\* .*?: (.* to .*) \*/", source, re.MULTILINE)
            for edits in _numbers(line[1], line.start(1))
        ),
        **{kind: _swaps(code, r"(?<= )[-+*/<>=!&|^]+(?= )|\+\+|--", groups) for kind, groups in OPERATORS.items()},
        "name": _swaps(code, r"\b[A-Za-z_]\w*", _name_groups(code)),
        "deletion": _rewrites(code, STATEMENT, ""),
        "condition": _rewrites(code, r"\bif \((.*)\) \{", r"if (!(\1)) {", "if (0) {", "if (1) {"),
        "arguments": _rewrites(code, rf"(?<=[(,]) ?({ARGUMENT}), ({ARGUMENT})(?=[,)])", r"\2, \1"),
        "repetition": _rewrites(code, STATEMENT, r"\g<0> \g<0>"),
        "order": _rewrites(code, rf"({STATEMENT})\n({STATEMENT})", r"\2\n\1"),
        "assigned value": _rewrites(code, r"(?<= = )([^;,{\n]+);$", r"-(\1);", r"(\1) + 1;"),
    }
    return {kind: listed for kind, edits in found.items() if (listed := list(edits))}


def random_edit(by_operator, rng):
    """An operator, then one of its sites, then one of its edits there; each with equal chances."""
    kind = list(by_operator)[rng.integers(len(by_operator))]
    edits = by_operator[kind][rng.integers(len(by_operator[kind]))]
    return kind, edits[rng.integers(len(edits))]
