"""The grammar of a string that is written as it is, with no escapes."""

import re

from modelkiln.runtime.chat.arguments.grammar import unwritable
from modelkiln.runtime.chat.arguments.lark import either, quoted
from modelkiln.runtime.chat.arguments.schema import Schema

_ANY = "/(?s:.*)/"
_LEAP = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([1-9][0-9]{{3}}-{_DAY}|{_LEAP}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_MARKS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|[$^]", re.S)
"""A pattern's anchors, and its escapes and classes, in which `^` and `$` are none."""


def raw_text(option: Schema, end: str, unenforced: set[str]) -> str:
    """A terminal's expression for a string's text, which does not hold the mark of its `end`.

    The keywords that it does not enforce are added to `unenforced`.
    """
    if "enum" in option:
        if unfit := [text for text in option["enum"] if end in text]:
            raise unwritable(unfit[0])
        return either(quoted(text) if text else "/(?:)/" for text in option["enum"])
    most = int(option["maxLength"]) if "maxLength" in option else ""
    parts = [f"/(?s:.{{{int(option.get('minLength', 0))},{most}}})/"]
    if "pattern" in option:
        parts.append(_searched(option["pattern"]))
    if option.get("format") in _FORMATS:
        parts.append(f"/{_FORMATS[option['format']]}/")
    elif "format" in option:
        unenforced.add("format")
    return " & ".join([*parts, _without(end)])


def _without(mark: str) -> str:
    """The texts that lack a mark, whose first character it has only once.

    A negation would be shorter, but beside a `maxLength` it exhausts llguidance's lexer.
    """
    first, *rest = (f"\\x{ord(character):02x}" for character in mark)
    after = ""
    for code in reversed(rest):
        further = f"|{code}{after}" if after else ""
        after = f"([^{first}{code}][^{first}]*{further})?"
    return f"/[^{first}]*({first}{after})*/" if rest else f"/[^{first}]*/"


def _searched(pattern: str) -> str:
    """The texts in which a pattern is found. A side that it anchors anywhere has no more text."""
    from llguidance import regex_to_lark  # planning imports this module, and needs none

    marks = _MARKS.findall(pattern)
    before = "" if {"^", r"\A"} & set(marks) else _ANY
    after = "" if {"$", r"\z"} & set(marks) else _ANY
    return f"({before} /(?:{regex_to_lark(pattern, 'dw')})/ {after})"
