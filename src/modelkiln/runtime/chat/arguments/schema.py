"""Takes a JSON schema apart, for the syntaxes whose grammar llguidance does not make.

A subschema becomes a list of options, of which a value must fit one. An option has one `type`, and
either an `enum` of scalars or keywords of that type: no `$ref`, `allOf`, `anyOf` or `oneOf`.
"""

import json
from contextlib import suppress
from functools import reduce
from typing import Any
from urllib.parse import unquote

from modelkiln.errors import InputError

Schema = dict[str, Any]
Subschema = Schema | bool
_LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems"}
_UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems"}
_RANGES = [("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems")]
_OF_NUMBERS = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"}
_OF_ITEMS = {"prefixItems", "items", "additionalItems"}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _OF_NUMBERS,
    "integer": _OF_NUMBERS,
    "boolean": set(),
    "null": set(),
    "array": {*_OF_ITEMS, "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_LACKING = ("patternProperties", "minProperties", "maxProperties")
_KEPT = {"type", "enum"}.union(*_KEYWORDS.values())
_TYPES = {str: "string", float: "number", int: "integer", bool: "boolean", type(None): "null"}
_MOST_EFFORT = 5_000_000
"""How many characters of subschemas may be read. References and unions can multiply them."""


class SchemaError(InputError):
    """A JSON schema is faulty, too large, or cannot be enforced."""


def property_of(option: Schema, name: str) -> Subschema:
    """The subschema of an object's property, listed or not."""
    found: Subschema = option.get("properties", {}).get(
        name, option.get("additionalProperties", True)
    )
    return found


def _types(node: Schema) -> list[str]:
    """The types that a subschema allows. Where any number is, "integer" is too."""
    given = node.get("type", list(_KEYWORDS))
    named = [given] if isinstance(given, str) else given
    return [t for t in _KEYWORDS if t in named or (t == "integer" and "number" in named)]


def _only(value: object) -> Schema:
    """The option that has no other value."""
    if isinstance(value, dict):
        properties = {name: {"const": each} for name, each in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    return {"type": _TYPES[type(value)], "enum": [value]}


def _enumerated(values: list[Any]) -> list[Schema]:
    """The options that have these values: one for each array or object, and each type of scalar."""
    options, scalars = [], dict[str, list[Any]]()
    for option in map(_only, values):
        if "enum" in option:
            scalars.setdefault(option["type"], []).extend(option["enum"])
        else:
            options.append(option)
    return options + [{"type": kind, "enum": each} for kind, each in scalars.items()]


def _is_empty(option: Schema) -> bool:
    """Whether an option's bounds leave no value between them."""
    return any(option[low] > option[high] for low, high in _RANGES if {low, high} <= option.keys())


class FlatSchema:
    def __init__(self, root: Schema) -> None:
        """`root` is a schema that llguidance can compile."""
        self._root, self._effort = root, 0
        self._options: dict[str, list[Schema]] = {}
        self.unenforced = set[str]()
        """The keywords that the options so far leave out."""

    def options(self, node: Subschema) -> list[Schema]:
        """The options of one of the root's subschemas. With none, no value fits."""
        if (text := json.dumps(node)) not in self._options:
            branches = self._branches(node, ())
            self._options[text] = [option for each in branches for option in self._by_type(each)]
        return self._options[text]

    def _spend(self, *nodes: Subschema) -> None:
        self._effort += 50 + len(json.dumps(nodes))
        if self._effort > _MOST_EFFORT:
            raise SchemaError(
                "The schema has too many combinations for this model's format of calls. Use "
                "fewer of `allOf`, `anyOf` and `$ref`."
            )

    def _branches(self, node: Subschema, within: tuple[str, ...]) -> list[Schema]:
        """A subschema as a union of some that name no other. It lies `within` these references."""
        if not isinstance(node, dict):
            return [{}] if node else []
        self._spend(node)
        self.unenforced.update(keyword for keyword in _LACKING if keyword in node)
        found = [{keyword: value for keyword, value in node.items() if keyword in _KEPT}]
        if "patternProperties" in node:
            found[0].pop("additionalProperties", None)
        unions = [self._branches(part, within) for part in node.get("allOf", ())]
        if "const" in node:
            unions.append([{"enum": [node["const"]]}])
        if (ref := node.get("$ref")) in within:
            return []
        if ref:
            unions.append(self._branches(self._resolved(ref), (*within, ref)))
        for parts in filter(None, map(node.get, ("anyOf", "oneOf"))):
            unions.append([each for part in parts for each in self._branches(part, within)])
        for union in unions:
            found = [self._both(a, b) for a in found for b in union]
        return found

    def _resolved(self, ref: str) -> Subschema:
        """What a JSON pointer names. An anchor is not looked for, and allows any value."""
        first, *path = unquote(ref).split("/")
        names = (name.replace("~1", "/").replace("~0", "~") for name in path)
        if first == "#":
            with suppress(LookupError, TypeError, ValueError):
                node: Any = self._root
                found: Subschema = reduce(
                    lambda at, name: at[int(name) if isinstance(at, list) else name], names, node
                )
                return found
        self.unenforced.add("$ref")
        return True

    def _both(self, a: Schema, b: Schema) -> Schema:
        """The branch whose values fit two others."""
        self._spend(a, b)
        both = b | a
        for keyword in a.keys() & b.keys() - {"properties"}:
            first, second = a[keyword], b[keyword]
            if keyword in _LOWER | _UPPER:
                both[keyword] = (max if keyword in _LOWER else min)(first, second)
            elif keyword == "type":
                both[keyword] = [kind for kind in _types(a) if kind in _types(b)]
            elif keyword == "enum":
                others = list(map(_only, second))
                both[keyword] = [value for value in first if _only(value) in others]
            elif keyword == "required":
                both[keyword] = [*first, *second]
            elif keyword == "additionalProperties":
                both[keyword] = {"allOf": [first, second]}
            elif first != second:
                self.unenforced.add("allOf")
        if a.keys() & _OF_ITEMS and b.keys() & _OF_ITEMS - a.keys():
            self.unenforced.add("allOf")
        if names := [*a.get("properties", ()), *b.get("properties", ())]:
            both["properties"] = {name: _all_of(a, b, name) for name in names}
        return both

    def _by_type(self, branch: Schema) -> list[Schema]:
        types = _types(branch)
        if "enum" in branch:
            options = [each for each in _enumerated(branch["enum"]) if each["type"] in types]
            for option in options:
                self.unenforced.update(branch.keys() & _KEYWORDS[option["type"]])
            return options
        options = [
            {"type": kind} | {key: value for key, value in branch.items() if key in _KEYWORDS[kind]}
            for kind in types
            if kind != "integer" or "number" not in types
        ]
        return [option for option in options if not _is_empty(option)]


def _all_of(a: Schema, b: Schema, name: str) -> Subschema:
    """The subschema of a property in an object that fits two branches."""
    parts = [part for part in (property_of(a, name), property_of(b, name)) if part is not True]
    return parts[0] if len(parts) == 1 else {"allOf": parts}
