"""`response_format`, on a model that raves, or that wants to write what a test says."""

import json

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits

from modelkiln.errors import InputError
from modelkiln.runtime.engine import grammar_compiler
from modelkiln.runtime.serve.errors import ApiError
from support.schemas import FLAG, SCHEMAS, TEXT, WHOLE, record, response_format
from support.scripted import Scripted, write_source
from support.tool_templates import FAMILIES

pytestmark = pytest.mark.xdist_group("structured_output")
NAME = response_format(record(name=TEXT))
ANN = '{"name": "Ann"}'


def scripted(factory, family, **how):
    home = factory.mktemp("scripted")
    return Scripted(write_source(home / "source", FAMILIES[family], **how), home / "version")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted(tmp_path_factory, "hermes")


@pytest.fixture(scope="module", params=["hermes in plain text", "hermes"])
def either(request, tmp_path_factory):
    """One whose tags are plain text in bytes, and one with SentencePiece and tags of one token."""
    return scripted(tmp_path_factory, request.param, spm=request.param == "hermes")


def test_what_a_schema_forces_is_known_ahead_and_asking_changes_no_mask(model):
    asked, left = (
        c.request.sampler.grammar for c in model.prepare(response_format=NAME, n=2).choices
    )
    for token in model.dialogue.tokenizer.encode('{"n', add_special_tokens=False).ids:
        asked.forced()
        np.testing.assert_array_equal(asked.allowed(), left.allowed())
        assert (asked.accept(token), left.accept(token)) == (True, True)
    assert b"".join(model.served.token_bytes[token] for token in asked.forced()).startswith(b"ame")
    np.testing.assert_array_equal(asked.allowed(), left.allowed())


def test_any_model_gives_answers_that_conform(either):
    ended = 0
    for seed, schema in enumerate(SCHEMAS.values()):
        closed = {"chat_template_kwargs": {"closed": True}, "temperature": seed % 2}
        answer = either.answer(seed=seed, response_format=response_format(schema), **closed)
        if answer.reason != "length":
            jsonschema.validate(json.loads(answer.content), schema)
            ended += 1
    assert ended >= 15


@pytest.mark.parametrize(
    "wish",
    ['{"name":"Ann"}', ANN, '{\n    "name": "Ren\\u00e9e 日"\n}', '{"name": "</s><|turn|>"}'],
)
def test_the_forms_that_models_write_pass_and_no_stop_string_or_marker_ends_them(model, wish):
    for seed in range(3):
        answer = model.answer(wish, seed, response_format=NAME, stop=["}", "Ann"])
        assert (answer.content, answer.reason) == (wish, "stop")
        assert set(model.generated[:-1]).isdisjoint(model.dialogue.markers)


@pytest.mark.parametrize(
    "wish",
    ["{" + "\n" * 500, '{"name":' + " " * 500, " " * 500, ANN + "\n", '{"name": "A", "b": 1}'],
)
def test_a_model_neither_wanders_in_white_space_nor_makes_up_a_property(model, wish):
    schema = record(name={"const": "A" if "b" in wish else "Ann"})
    closed = {"chat_template_kwargs": {"closed": True}}
    answer = model.answer(wish, response_format=response_format(schema), **closed)
    jsonschema.validate(json.loads(answer.content), schema | {"additionalProperties": False})
    assert (answer.content[-1], len(answer.content) < 100) == ("}", True)


@pytest.mark.parametrize("opened", [False, True])
def test_thinking_is_free_and_the_schema_follows_it(either, opened):
    asked = {"response_format": NAME, "chat_template_kwargs": {"opened": opened}}
    thinking = ("" if opened else "<think>") + "Hm, {not JSON}.</think>"
    for seed in range(4):
        answer = either.answer(f"{thinking}\n\n{ANN}", seed, **asked)
        assert (answer.reasoning, answer.content) == ("Hm, {not JSON}.", ANN)
        answer = either.answer(f"{thinking}X marks it", seed, **asked)
        assert answer.content.lstrip().startswith("{")
    assert (
        either.answer(thinking.removesuffix("</think>"), max_tokens=30, **asked).reason == "length"
    )


def test_a_prompt_that_closed_its_thinking_allows_no_more(model):
    asked = {"response_format": NAME, "chat_template_kwargs": {"closed": True}}
    answer = model.answer(f"<think>Hm</think>{ANN}", **asked)
    assert (answer.reasoning, answer.content.lstrip()[0]) == ("", "{")


def test_the_mask_comes_before_the_cut_offs_and_outranks_what_is_forbidden(model):
    brace = model.dialogue.encode("}")
    for parameters in ({"top_k": 1}, {"min_tokens": 99}, {"suppress_tokens": brace}):
        asked = {"response_format": response_format({"const": {"a": 1}})} | parameters
        answer = model.answer("No", chat_template_kwargs={"closed": True}, **asked)
        assert (json.loads(answer.content), answer.reason) == ({"a": 1}, "stop")


def nested(depth):
    return record(a=nested(depth - 1)) if depth else TEXT


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "`uniqueItems`"),
        (record(a={"not": TEXT}) | {"x-guidance": {"lenient": True}}, "`not`"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "if": TEXT}, "`if`"),
        (record(a=TEXT | {"format": "colour"}), '`format`: "colour"'),
        (TEXT | {"pattern": "^(?!a)"}, "`pattern`"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "`oneOf`"),
        ({"properties": {"a": TEXT, "b": TEXT, "c": TEXT}, "minProperties": 2}, "`minProperties`"),
        ({"patternProperties": {"a": TEXT, "b": FLAG}}, "`patternProperties`"),
        ({"type": "array", "maxItems": 2**31}, "`maxItems`"),
        (record(a={"$ref": "other.json"}), "never fetched"),
        (record(a={"$ref": "#/$defs/absent"}), "absent"),
        (record(a={"$id": "b", "$ref": "#"}), "`$id`"),
        ({"minimum": "é" * 100}, "cannot be compiled"),
        ({"type": "word"}, "Invalid type: word"),
        (WHOLE | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
        (WHOLE | {"maximum": float("inf")}, "not finite"),
        ({"description": "a" * 100_000}, "100,000 bytes"),
        ({"anyOf": [{}] * 2000}, "2,000 subschemas"),
        (nested(16), "32 levels"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(model, schema, cause):
    with pytest.raises(ApiError) as raised:
        model.prepare(response_format=response_format(schema))
    error = raised.value.body["error"]
    assert (raised.value.status, error["param"]) == (400, "response_format")
    assert cause in error["message"]


def test_the_longest_chain_of_references_compiles(model):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(998)}
    chain = {"$ref": "#/$defs/0", "$defs": links | {"998": TEXT}}
    assert model.answer("[[]]", response_format=response_format(chain)).content == "[[]]"


def test_a_matcher_that_fails_midway_is_an_error_that_the_engine_gives_its_request(
    model, monkeypatch
):
    monkeypatch.setattr(grammar_compiler, "LIMITS", LLParserLimits(max_items_in_row=30))
    wide = record(a={"anyOf": [record(**{f"k{n}": FLAG}) for n in range(50)]})
    (choice,) = model.prepare(response_format=response_format(wide), temperature=0).choices
    logits = np.zeros(model.served.vocab_size, np.float32)
    logits[model.dialogue.encode("{")] = 1
    with pytest.raises(InputError, match="failed during the answer"):
        list(map(choice.request.sampler.sample, [logits] * 20))
