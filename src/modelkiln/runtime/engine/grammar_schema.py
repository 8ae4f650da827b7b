"""Turns a client's JSON schema into one that llguidance enforces whole, or says why it cannot.

Only the keywords that constrain a value are passed on, so a schema can set no option of llguidance.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from modelkiln.runtime.chat.arguments.lark import Lark
from modelkiln.runtime.chat.arguments.schema import Schema, SchemaError
from modelkiln.runtime.chat.tool_format import ToolFormat

MOST_BYTES, MOST_DEPTH, MOST_SUBSCHEMAS, MOST_ITEMS = 100_000, 32, 2_000, 10_000
LIMITS = LLParserLimits(verbose_errors=False)

_OPTIONS = {
    "whitespace_pattern": r" |\n[ \t]{0,20}",
    "json_allow_general_unicode_escapes": True,
}
_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_NESTING = {"items", "additionalItems", "prefixItems", "additionalProperties", *_APPLICATORS}
_OF_OBJECTS = {"properties", "patternProperties", "additionalProperties", "minProperties"}
_PLAIN = """
    $ref $anchor type const enum required minProperties maxProperties minItems maxItems minLength
    maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
""".split()
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST = 2**53
"""Looser bounds, such as those of int64, are tightened to this. llguidance fails on some."""
_LACKING = """
    not if contains uniqueItems propertyNames dependencies dependentRequired dependentSchemas
    unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef
""".split()
"""The keywords that llguidance lacks. Others, such as `then`, mean nothing without one of these."""
_VACUOUS = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("propertyNames", {})]
_TRIED = {"pattern": "string", "format": "string", "multipleOf": "number"}
"""The keywords of which llguidance takes only some values, and the type that each applies to."""
_IN_PART = {
    "oneOf": "oneOf",
    "minProperties": "min/maxProperties",
    "maxProperties": "maxProperties",
    "patternProperties": "patternPropert",
}
"""The keywords that it takes only in some schemas, and how its errors name each."""


def _fault(schema: Schema) -> str:
    """Why llguidance cannot compile a schema, or nothing."""
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    except BaseException as error:  # a panic of its Rust code is no Exception, and has no module
        if type(error).__name__ != "PanicException":
            raise
        return "a keyword has a value of the wrong kind"
    return " ".join(messages[0].split())[:300] if failed else ""


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _require_size(schema: Schema) -> None:
    try:
        size = len(json.dumps(schema, allow_nan=False, separators=(",", ":")))
    except ValueError:
        raise SchemaError("The schema has a number that is not finite. Correct it.") from None
    if size > MOST_BYTES:
        raise SchemaError(f"The schema has over {MOST_BYTES:,} bytes. Shorten it.")
    if _depth(schema) > MOST_DEPTH:
        raise SchemaError(f"The schema's JSON is over {MOST_DEPTH} levels deep. Flatten it.")


def _is_lacking(keyword: str, value: Any) -> bool:
    if keyword in _TRIED:
        return bool(_fault({"type": _TRIED[keyword], keyword: value}))
    if keyword in ("minItems", "maxItems"):  # llguidance makes a rule for each item
        return isinstance(value, int | float) and value > MOST_ITEMS
    return keyword in _LACKING and (keyword, value) not in _VACUOUS


def _tags(schema: object) -> list[Any]:
    """The only values that a property's schema allows, if it lists them."""
    if not isinstance(schema, dict):
        return []
    tags = [schema["const"]] if "const" in schema else schema.get("enum")
    return tags if isinstance(tags, list) and all(isinstance(t, str) for t in tags) else []


def _requires(schema: Schema, name: str) -> bool:
    required = schema.get("required")
    return isinstance(required, list) and name in required


class EnforcedSchema:
    """A schema for llguidance, and the keywords of the client's that it leaves `unenforced`."""

    def __init__(self, given: Schema, *, strict: bool, calls: ToolFormat | None = None) -> None:
        """With `strict`, a keyword that cannot be enforced is refused.

        A tool's schema comes with the format of the `calls`, whose syntax may enforce less.
        """
        _require_size(given)
        self._strict, self._nodes = strict, list[Schema]()
        self.unenforced: list[str] = []
        self.schema: Schema = self._cleaned(given)
        composed = any(map(self._is_composed, self._nodes))
        for node in self._nodes:
            self._untangle_union(node)
        while fault := _fault(self.schema):
            self._drop_cause(fault)
        if not composed and not any("oneOf" in node for node in self._nodes):
            self._close_objects()
        self.schema["x-guidance"] = _OPTIONS
        if calls:
            calls.arguments.grammar(self.schema, lark := Lark({}))
            for keyword in sorted(lark.unenforced):
                self._give_up(keyword, " in this model's format of calls")

    def _give_up(self, keyword: str, detail: str = "") -> None:
        if self._strict:
            raise SchemaError(
                f"`kiln serve` cannot enforce the schema's `{keyword}`{detail}. Remove or "
                "simplify it."
            )
        if keyword not in self.unenforced:
            self.unenforced.append(keyword)

    def _cleaned(self, given: Any) -> Any:
        if isinstance(given, list):
            return list(map(self._cleaned, given))
        if not isinstance(given, dict):
            return given
        node: Schema = {}
        self._nodes.append(node)
        if len(self._nodes) > MOST_SUBSCHEMAS:
            raise SchemaError(f"The schema has over {MOST_SUBSCHEMAS:,} subschemas. Shorten it.")
        for keyword, value in self._constraints(given):
            if keyword in _BOUNDS and isinstance(value, int | float):
                sign = _BOUNDS[keyword]
                node[keyword] = value if sign * value < _LARGEST else sign * _LARGEST
            elif keyword in _PLAIN:
                node[keyword] = value
            elif keyword in _MAPS and isinstance(value, dict):
                node[keyword] = {name: self._cleaned(each) for name, each in value.items()}
            elif keyword in _MAPS | _NESTING:
                node[keyword] = self._cleaned(value)
        return node

    def _constraints(self, given: Schema) -> Iterator[tuple[str, Any]]:
        """A subschema's keywords and values, less those that cannot be enforced."""
        for keyword, value in given.items():
            shown = json.dumps(value)[:100]
            if keyword == "$ref" and not str(value).startswith("#"):
                raise SchemaError(
                    f"The `$ref` {shown} is outside the schema, and is never fetched. Put what it "
                    "names in `$defs`."
                )
            if keyword == "format" and given.get("type") in ("integer", "number"):
                continue  # such as OpenAPI's int32, which no validator checks
            moves_base = keyword == "$id" and self._nodes[1:] and "$ref" in json.dumps(given)
            if _is_lacking(keyword, value) or (moves_base and not str(value).startswith("#")):
                self._give_up(keyword, f": {shown}")
            else:
                yield keyword, value

    def _resolved(self, node: object) -> Schema:
        """A subschema, or the definition that it does no more than name."""
        if isinstance(node, dict) and node.keys() == {"$ref"}:
            section, _, name = str(node["$ref"]).removeprefix("#/").partition("/")
            definitions = self.schema.get(section)
            node = definitions.get(name) if isinstance(definitions, dict) else None
        return node if isinstance(node, dict) else {}

    def _untangle_union(self, node: Schema) -> None:
        """Make `anyOf` of a `oneOf` whose objects one property tells apart, as pydantic's do."""
        if not isinstance(options := node.get("oneOf"), list) or "anyOf" in node:
            return
        objects = list(map(self._resolved, options))
        listed = [each.get("properties") for each in objects if each.get("type") == "object"]
        maps = [each for each in listed if isinstance(each, dict)]
        for name in maps[0] if maps and len(maps) == len(options) else ():
            tags = [_tags(each.get(name)) for each in maps]
            if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
                del node["oneOf"]
                node["anyOf"] = [
                    option if _requires(found, name) else {"allOf": [option, {"required": [name]}]}
                    for option, found in zip(options, objects, strict=True)
                ]
                return

    def _drop_cause(self, fault: str) -> None:
        """Give up the keyword that llguidance's error names. Any other error is the schema's."""
        for keyword, words in _IN_PART.items():
            if re.search(words, fault) and (nodes := [n for n in self._nodes if keyword in n]):
                self._give_up(keyword, " in this place")
                for node in nodes:
                    value = node.pop(keyword)
                    if keyword == "oneOf":
                        node.setdefault("anyOf", value)
                return
        raise SchemaError(f"The schema cannot be compiled: {fault.rstrip('.')}. Correct it.")

    @staticmethod
    def _is_composed(node: Schema) -> bool:
        """Whether several schemas may each describe some properties of one object."""
        parts = node.get("allOf")
        describes = bool(node.keys() & {*_OF_OBJECTS, "required"})
        several = isinstance(parts, list) and len(parts) > 1
        return several or len(node.keys() & _APPLICATORS) + describes > 1

    def _close_objects(self) -> None:
        """Keep a model from making up properties, where a schema lists some and says no more."""
        for node in self._nodes:
            listed, required = node.get("properties"), node.get("required", [])
            if isinstance(listed, dict) and isinstance(required, list):
                is_silent = node.keys() & _OF_OBJECTS == {"properties"}
                if listed and is_silent and all(str(name) in listed for name in required):
                    node["additionalProperties"] = False
