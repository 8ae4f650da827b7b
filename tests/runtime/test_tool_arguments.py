"""Arguments that are not JSON: what the grammar allows of them, and what they are read as."""

import ast
import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.runtime.chat.chat_config import read_config
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.messages import calling
from modelkiln.runtime.chat.tool_parser import ToolCallParser
from modelkiln.runtime.engine.grammar import Grammar
from modelkiln.runtime.serve.errors import ApiError
from support.schemas import FLAG, SCHEMAS, TEXT, WHOLE, record
from support.scripted import Scripted, write_source
from support.tool_templates import FAMILIES

pytestmark = pytest.mark.xdist_group("tool_arguments")
NAMES = ["xml", "pythonic", "pythonic, unwritten", "gemma"]
each_syntax = pytest.mark.parametrize("name", ["xml", "pythonic", "gemma"])
QUESTION = {"role": "user", "content": "Hi"}
NULL = {"type": "null"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("syntaxes")


@pytest.fixture(scope="module")
def models(home):
    return {
        name: Scripted(write_source(home / f"source {name}", FAMILIES[name]), home / name)
        for name in [*NAMES, "hermes"]
    }


def offer(schema, **more):
    function = {"name": "f", "parameters": schema, **more}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def rendered(model, arguments):
    """The call with these arguments, as the model's template writes it."""
    template, form = model.dialogue.chat_template, model.dialogue.tool_format
    text = template.prompt(template.adapted([QUESTION, calling([("f", arguments)])]), {})
    return text[text.index(form.marker) : text.rindex(form.end) + len(form.end)]


def allows(model, schema, text):
    """Whether the grammar lets a model write this answer, and end."""
    grammar = model.prepare(**offer(schema)).requests[0].sampler.grammar
    tokens = [*model.dialogue.encode(text), model.dialogue.stop_ids[0]]
    return all(grammar.allowed()[token] and grammar.accept(token) for token in tokens)


def read(model, schema, text, cuts=()):
    parser = ToolCallParser(model.dialogue.tool_format, {"f": schema}, json_answer=False)
    pieces = (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    return "".join(call.arguments for each in pieces for call in parser.add(each, last=False).calls)


def schema_of(value):
    if isinstance(value, dict):
        return record(**{key: schema_of(each) for key, each in value.items()})
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [*map(schema_of, value), NULL]}}
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
    return {"type": kinds[type(value)]}


_AWKWARD = [*'aé😀 \n\t"{}[]()<>:=,', "1", "true", "None", "</param", '<|"|', "it's", "\x7f"]


def values(name):
    """JSON values, less the strings that the pythonic template, which escapes nothing, garbles."""
    words = _AWKWARD if name == "pythonic" else [*_AWKWARD, "'", "\\", "\\n"]
    texts = st.lists(st.sampled_from(words), max_size=5).map("".join)
    numbers = st.integers(-(10**9), 10**9) | st.sampled_from([0.5, -2.25, 1e-7, 1e30])
    keys = st.sampled_from(["a", "ab", "B", "a b", "größe", "x-y", "1"])
    value = st.recursive(
        texts.filter(lambda text: '<|"|>' not in text) | numbers | st.booleans() | st.none(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=6,
    )
    return st.dictionaries(keys, value, max_size=4)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_what_a_template_writes_is_read_back_wherever_it_is_cut(models, name, data):
    model, arguments = models[name], data.draw(values(name))
    text, schema = rendered(model, arguments), schema_of(arguments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    whole = read(model, schema, text)
    assert json.dumps(json.loads(whole), sort_keys=True) == json.dumps(arguments, sort_keys=True)
    assert read(model, schema, text, cuts) == read(model, schema, text, range(len(text))) == whole
    assert allows(model, schema, text)


def holding(schema):
    """A tool's schema with one parameter of this schema, whose definitions move to the top."""
    moved = {key: schema[key] for key in ("$schema", "$defs", "definitions") if key in schema}
    return record(v={key: value for key, value in schema.items() if key not in moved}) | moved


_PAIR = {"type": "array", "items": [WHOLE, TEXT], "additionalItems": False, "minItems": 1}
_PAIR["$schema"] = "http://json-schema.org/draft-07/schema#"
_OPEN = {"type": "object", "properties": {"a": WHOLE}, "additionalProperties": FLAG}
FITS = [
    (TEXT | {"minLength": 2, "maxLength": 3}, ["ab", "é\n😀"], ["a", "abcd"]),
    (TEXT | {"pattern": r"^\d+/[^$]$"}, ["12/x"], ["a12/x", "12/xy"]),
    (TEXT | {"maxLength": 5000}, ["<</p <|\"| it's </parameter"], []),
    ({"anyOf": [TEXT | {"maxLength": 5000}, {"type": "array"}]}, ["a", ["b"]], []),
    ({"anyOf": [TEXT | {"minLength": 2, "maxLength": 1}, NULL]}, [None], ["a"]),
    (TEXT | {"pattern": "b+"}, ["abba"], ["aa"]),
    (TEXT | {"format": "date-time"}, ["2024-02-29T23:59:59.5Z"], ["2023-02-29T00:00:00Z", "now"]),
    ({"enum": ["a", "", "it's", 2, None, [1], {"b": True}]}, ["", "it's", 2, None, [1]], ["b", 3]),
    ({"const": {"b": [True]}}, [{"b": [True]}], [{"b": [False]}, {}]),
    (WHOLE | {"minimum": 2, "multipleOf": 2}, [2, 10], [0, 3, 2.5]),
    ({"type": ["string", "null"]}, [None, "Nonesuch", "12"], []),
    ({"anyOf": [TEXT, {"type": "array", "items": WHOLE}]}, ["a", [1, 2]], [["a"]]),
    ({"anyOf": [WHOLE | {"maximum": 3}, FLAG]}, [3, False], [4, None]),
    ({}, ["[INFO] a", 1.5, None, [{"a": ["b"]}], "[NaN]"], []),
    ({"type": "array", "minItems": 2, "maxItems": 3}, [[1, "a"], [1, 2, 3]], [[1], [1] * 4]),
    (_PAIR, [[1], [1, "a"]], [[], ["a"], [1, "a", 2]]),
    (_OPEN, [{}, {"a": 1, "b": True}, {"ab": False}], [{"a": True}, {"b": 1}]),
    (
        {"type": "object", "properties": {"a": WHOLE, "b": False, "c": WHOLE}},
        [{"c": 1}],
        [{"b": 1}],
    ),
    (SCHEMAS["a book"], [{"title": "a", "pages": 1}], [{"title": "a"}]),
    (SCHEMAS["a pet's owner"], [{"pet": {"kind": "cat", "lives": 9}}], [{"pet": {"lives": 9}}]),
    (
        SCHEMAS["a tree"],
        [{"label": "a", "children": [{"label": "b", "children": []}]}],
        [{"label": "a", "children": [{"label": "b"}]}],
    ),
]


@each_syntax
@pytest.mark.parametrize(("schema", "fitting", "unfit"), FITS)
def test_the_grammar_allows_what_fits_the_schema_and_no_more(models, name, schema, fitting, unfit):
    model, schema = models[name], holding(schema)
    assert "warnings" not in model.prepare(**offer(schema)).head
    for value in fitting:
        assert allows(model, schema, text := rendered(model, {"v": value})), value
        assert json.loads(read(model, schema, text)) == {"v": value}
    assert [value for value in unfit if allows(model, schema, rendered(model, {"v": value}))] == []


@each_syntax
def test_an_enum_may_have_more_values_than_a_parser_has_items(models, name):
    model, schema = models[name], record(v={"enum": [f"w{n}" for n in range(2500)]})
    grammar = Grammar(model.served.grammars.compile(None, {"f": schema}, must_call=True))
    for token in model.dialogue.encode(rendered(model, {"v": "w2499"})):
        assert grammar.allowed()[token]
        grammar.accept(token)


def rave(model, schema, seed):
    """The answer of a model that writes any allowed token, and mostly those that end something."""
    grammar = model.prepare(**offer(schema), parallel_tool_calls=False).requests[0].sampler.grammar
    spelled = [model.served.token_bytes[token] for token in range(model.served.vocab_size)]
    weights = np.array([40.0 if data[:1] in b"\"',)]}<" else 1.0 for data in spelled])
    closing, random = b"\n</parameter>", np.random.default_rng(seed)
    written = model.dialogue.tool_format.marker.encode()
    assert grammar.accept(spelled.index(written))
    while len(written) < 2000:
        begun = max(n for n in range(len(closing)) if written.endswith(closing[:n]))
        chances = weights * grammar.allowed()
        chances[spelled.index(closing[begun : begun + 1])] *= 10_000 if begun else 30
        token = random.choice(len(spelled), p=chances / chances.sum())
        if token in model.dialogue.stop_ids:
            return written.decode()
        assert grammar.accept(token)
        written += spelled[token]
    return None


@each_syntax
def test_whatever_the_grammar_allows_is_read_as_arguments_that_conform(models, name):
    model, ended = models[name], 0
    schemas = [holding(each) for each in [*SCHEMAS.values(), *(fit[0] for fit in FITS)]]
    for seed, schema in enumerate([*schemas, _OPEN, SCHEMAS["odd keys"], SCHEMAS["a book"]]):
        is_enforced = "warnings" not in model.prepare(**offer(schema)).head
        if is_enforced and (text := rave(model, schema, seed)):
            jsonschema.validate(json.loads(read(model, schema, text)), schema)
            ended += 1
    assert ended > 30


@each_syntax
def test_a_string_is_streamed_before_it_ends(models, name):
    text = rendered(models[name], {"v": "one two"})
    assert read(models[name], record(v=TEXT), text[: text.index("two")]) == '{"v": "one '


@pytest.mark.parametrize(
    "literal",
    [r'"a\n\"\\\u00e9"', r"'\x41\U0001F600\t\''", "[True, None, {'a': -1e-3,\"b\":''}]", "'a\"b'"],
)
def test_pythons_literals_are_read_as_python_reads_them(models, literal):
    model, text = models["pythonic"], f"<|tool_call_start|>[f(v={literal})]<|tool_call_end|>"
    assert allows(model, record(v={}), text)
    for cuts in ((), range(len(text))):
        assert json.loads(read(model, {}, text, cuts)) == {"v": ast.literal_eval(literal)}


def test_a_parameter_ends_though_the_line_break_before_its_end_is_missing(models):
    model, schema = models["xml"], record(v=TEXT)
    text = rendered(model, {"v": "a"}).replace("a\n</", "a</")
    assert (allows(model, schema, text), read(model, schema, text)) == (True, '{"v": "a"}')


@pytest.mark.parametrize(
    ("name", "schema", "keyword"),
    [
        ("gemma", TEXT | {"format": "email"}, "format"),
        ("pythonic", SCHEMAS["scores by name"], "maxProperties"),
        ("xml", {"anyOf": [TEXT, WHOLE | {"minimum": 1}]}, "minimum"),
        ("gemma", {"allOf": [TEXT | {"pattern": "a"}, {"pattern": "b"}]}, "allOf"),
    ],
)
def test_a_keyword_that_only_json_enforces_is_named(models, name, schema, keyword):
    assert "warnings" not in models["hermes"].prepare(**offer(holding(schema))).head
    (warning,) = models[name].prepare(**offer(holding(schema))).head["warnings"]
    assert f"`{keyword}` in f" in warning
    with pytest.raises(ApiError) as raised:
        models[name].prepare(**offer(holding(schema), strict=True))
    assert f"`{keyword}` in this model's format" in raised.value.body["error"]["message"]


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("pythonic", record(**{"a=b": TEXT})),
        ("xml", record(**{"a\nb": TEXT})),
        ("xml", record(v={"const": "</parameter>"})),
        ("gemma", record(v={"const": '<|"|>'})),
    ],
)
def test_a_name_or_a_constant_that_a_syntax_cannot_write_is_refused(models, name, schema):
    with pytest.raises(ApiError) as raised:
        models[name].prepare(**offer(schema))
    assert "cannot hold the schema's" in raised.value.body["error"]["message"]


def test_an_answer_also_ends_at_the_token_that_opens_a_calls_result(models):
    dialogue = models["gemma"].dialogue
    assert set(map(dialogue.tokenizer.id_to_token, dialogue.stop_ids)) == {
        "</s>",
        "<|tool_response>",
    }


def test_a_release_that_lacks_a_syntax_finds_no_format_of_calls(models, home):
    config, of_json = read_config(home / "xml"), read_config(home / "hermes")
    assert "tool_calls" not in config["chat_template"]
    assert "syntax" not in of_json["chat_template"]["tool_calls"]
    assert "tool_format" not in of_json
    config["tool_format"]["syntax"] = "yaml"
    assert ChatTemplate.of_config(config, home / "xml").tool_format is None
