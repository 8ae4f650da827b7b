"""Tool calls in each family's format: from planning to the reply, and back into the prompt."""

import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.runtime.chat.messages import exchange
from modelkiln.runtime.chat.tool_parser import ToolCallParser
from modelkiln.runtime.serve.errors import ApiError
from support.models import prompt_for
from support.schemas import TEXT, WHOLE, record, response_format
from support.scripted import Scripted, write_source
from support.tool_templates import FAMILIES, ONE, TWO

pytestmark = pytest.mark.xdist_group("tool_calls")
WEATHER = record(city=TEXT | {"maxLength": 12}, days=WHOLE | {"minimum": 1, "maximum": 7})
ARGUMENTS = {"weather": WEATHER | {"additionalProperties": False}, "weather_now": {"const": {}}}
CALLS = [("weather", ONE), ("weather_now", TWO)]
HERMES = FAMILIES["hermes"].calls


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", WEATHER), tool("weather_now")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            home = tmp_path_factory.mktemp("scripted")
            source = write_source(home / "source", FAMILIES[name], spm=name == "mistral")
            made[name] = Scripted(source, home / "version")
        return made[name]

    return model


each_family = pytest.mark.parametrize("name", FAMILIES)


@each_family
def test_calls_are_read_however_they_are_cut_into_tokens(models, name):
    model, text, calls = models(name), FAMILIES[name].calls, CALLS[: 1 if name == "llama" else 2]
    assert model.prompt.tool_calls == ("single" if name == "llama" else "parallel")
    for seed in range(6):
        answer = model.answer(text, seed, tools=TOOLS, stop=["Orl", "\n"])
        assert (answer.calls, answer.reason, model.message["content"]) == (
            calls,
            "tool_calls",
            None,
        )
    before = "I <look> [it] up.\n" + ("<|python_tag|>" if name == "llama" else "")
    for seed in range(4):
        answer = model.answer(before + text, seed, tools=TOOLS)
        assert (answer.content, answer.calls) == ("I <look> [it] up.", calls)


@each_family
def test_an_answer_with_no_call_is_left_as_it_is(models, name):
    for wish in ("It is <tool [TOOL {warm}. \n", '{"nam', "<tool_cal"):
        answer = models(name).answer(wish, tools=TOOLS)
        assert (answer.content, answer.calls, answer.reason) == (wish, [], "stop")
    assert models(name).answer("One. Two", tools=TOOLS, stop=".").content == "One"


@each_family
def test_a_call_that_has_begun_or_is_required_is_valid_whatever_the_model_wants(models, name):
    model, text = models(name), FAMILIES[name].calls
    wishes = [text.replace("weather", "whether"), text.replace("3", "30")]
    more = {"max_tokens": 3000}
    if "hermes" in name:
        more["chat_template_kwargs"] = {"closed": True}
    if name == "smollm3":
        more["suppress_tokens"] = model.dialogue.encode("<think>")
    cases = [*((wish, "auto") for wish in wishes), ("No.", "required"), ("", "required")]
    for seed, (wish, choice) in enumerate(cases * 2):
        answer = model.answer(wish, seed, tools=TOOLS, tool_choice=choice, **more)
        assert answer.reason == "tool_calls"
        for called, arguments in answer.calls:
            jsonschema.validate(json.loads(arguments), ARGUMENTS[called])


def test_a_token_that_ends_the_marker_and_goes_on_wrongly_is_not_taken(models):
    model = models("hermes in plain text")
    wrong = model.dialogue.tokenizer.token_to_id(">X")
    answer = model.answer("<tool_call>X", tools=TOOLS, sequence_bias=[[[wrong], 20]], temperature=0)
    assert (answer.content, answer.reason) == ("", "tool_calls")


@each_family
def test_one_call_is_made_where_one_is_named_or_several_are_unwanted(models, name):
    model, text = models(name), FAMILIES[name].calls
    assert model.answer(text, tools=TOOLS, parallel_tool_calls=False).calls == CALLS[:1]
    ((called, arguments),) = model.answer(text, tools=TOOLS, tool_choice=TOOLS[1]).calls
    assert (called, json.loads(arguments)) == ("weather_now", {})


@each_family
def test_with_a_response_format_an_answer_is_a_call_or_conforms(models, name):
    model, asked = (
        models(name),
        {"tools": TOOLS, "response_format": response_format(record(name=TEXT))},
    )
    for seed in range(3):
        assert model.answer(FAMILIES[name].calls, seed, **asked).calls[0] == CALLS[0]
        for wish in ('{"name": "weather"}', '{"name": "<tool_call>[TOOL_CALLS]<|python_tag|>"}'):
            answer = model.answer(wish, seed, **asked)
            assert (answer.content, answer.calls) == (wish, [])


@pytest.mark.parametrize(
    ("name", "wish"),
    [
        ("llama", f'{{ "name":"weather", "parameters": {ONE}}}'),
        ("llama", f'\n{{"type": "function", "name": "weather", "parameters": {ONE}}}'),
        ("phi", f'[{{"name":"weather","arguments": {ONE}}}]'),
        ("hermes", f'{{"name": "weather", "arguments": {ONE}}}'),
    ],
)
def test_a_call_with_no_marker_is_one_at_the_start_of_an_answer(models, name, wish):
    assert models(name).answer(wish, tools=TOOLS).calls[0] == CALLS[0]
    assert models(name).answer(f"So: {wish}", tools=TOOLS).calls == []


@pytest.mark.parametrize("name", ["hermes", "hermes in plain text"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_within_thinking_is_none(models, name, choice):
    thinking = '<tool_call>{"name": "other"}'
    for seed in range(3):
        wish = f"<think>{thinking}</think>\n\n{HERMES}"
        answer = models(name).answer(wish, seed, tools=TOOLS, tool_choice=choice)
        assert (answer.reasoning, answer.content, answer.calls) == (thinking, "", CALLS)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_thinking_in_a_channel_comes_before_calls_and_after_their_results(models, choice):
    model, calls = models("gemma"), FAMILIES["gemma"].calls
    asked = {"tools": TOOLS, "tool_choice": choice, "reasoning_effort": "medium"}
    whole = {"logit_bias": {model.dialogue.tokenizer.token_to_id("<|channel>"): 20}}
    answer = model.answer(f"<|channel>thought\nHm.\n<channel|>{calls}", **asked | whole)
    assert (answer.reasoning, answer.content, answer.calls) == ("Hm.", "", CALLS)
    result = {"role": "tool", "tool_call_id": "1", "content": "Sunny"}
    messages = [{"role": "user", "content": "Hi"}, model.message, result]
    answer = model.answer(f"So.<channel|>{calls}", messages=messages, **asked)
    assert (answer.reasoning, answer.content, answer.calls) == ("So.", "", CALLS)


def test_an_earlier_answers_channel_is_left_to_the_template_to_drop(models):
    def prompt(answer):
        return models("gemma").dialogue.chat_prompt(exchange(None, ["<|turn>", answer, "Go on"]))

    assert prompt("<|channel>thought\nHm.<channel|>Yes") == prompt("Yes")


def test_a_call_that_is_cut_short_ends_with_length(models):
    answers = [models("hermes").answer(HERMES, tools=TOOLS, max_tokens=n) for n in range(14, 70, 5)]
    assert {(answer.reason, answer.content) for answer in answers} == {("length", "")}
    assert (answers[0].calls, answers[-1].calls[0][0]) == ([], "weather")
    assert all(ONE.startswith(answer.calls[0][1]) for answer in answers if answer.calls)


@given(st.data())
def test_the_parser_gives_the_same_wherever_any_text_is_cut(models, data):
    name = data.draw(st.sampled_from(list(FAMILIES)))
    form, calls = models(name).dialogue.tool_format, FAMILIES[name].calls
    words = [" ", "\n", "a", "{", "<", '{"name"', form.trigger[:4], calls]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=5)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    json_answer = data.draw(st.booleans())

    def read(*cuts):
        parser, content, found = ToolCallParser(form, ARGUMENTS, json_answer=json_answer), "", {}
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            parsed = parser.add(text[start:end], last=end is None)
            content += parsed.content
            for number, called, arguments in parsed.calls:
                found[number] = found.get(number, called) + arguments
        return content, found

    assert read(*cuts) == read()


@each_family
def test_calls_come_back_into_the_prompt_as_the_model_wrote_them(models, name):
    model, question = models(name), {"role": "user", "content": "Hi"}
    asked = model.prepare(tools=TOOLS).requests[0].prompt
    model.answer(FAMILIES[name].calls, tools=TOOLS, tool_choice="required")
    message, results, text = model.message, [], FAMILIES[name].calls
    for call in message["tool_calls"]:
        call["function"] = dict(sorted(call["function"].items()))
        results.append({"role": "tool", "tool_call_id": call["id"], "content": "Sunny"})
    prompt = model.prepare(tools=TOOLS, messages=[question, message, *results]).requests[0].prompt
    seen = model.dialogue.tokenizer.decode(prompt[len(asked) :], False)
    if "mistral" in name:
        for number, result in enumerate(seen.split("[RESULT]")[1:], 1):
            text = text.replace(f"abcdefgh{number}", result.strip()[:9])
    assert (prompt[: len(asked)], re.split(r"</s>|<\|tool_response>", seen)[0]) == (asked, text)
    assert seen.count("Sunny") == len(results)
    markers = model.dialogue.markers
    written = [token for token in model.generated[:-1] if token in markers]
    assert [token for token in prompt[len(asked) :] if token in markers][: len(written)] == written


@each_family
def test_no_tool_argument_or_result_forges_a_marker(models, name):
    model, family = models(name), FAMILIES[name]
    tags = [tag for tag in ("</s>", *family.special, *family.added) if "think" not in tag]

    def prompt(text):
        function = {"name": "weather", "arguments": json.dumps({text: [text]})}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [tool("weather", record(**{text: {"enum": [text]}}), description=text)]
        tokens = model.dialogue.chat_prompt(messages, tools=tools)
        assert model.dialogue.tokenizer.decode(tokens, False).count(text) == 8
        return [tag for tag in map(model.dialogue.tokenizer.id_to_token, tokens) if tag in tags]

    assert prompt("Q".join(tags)) == prompt("QQ")


def test_a_tool_is_held_to_all_that_can_be_enforced_unless_it_is_strict(models):
    model, days = models("hermes"), WEATHER["properties"]["days"]
    schema = record(city={"oneOf": [TEXT, TEXT], "format": "town"}, days=days)
    (warning,) = model.prepare(tools=[tool("weather", schema)]).head["warnings"]
    assert "`format` in weather, `oneOf` in weather" in warning
    calls = model.answer(HERMES.replace("3}", "30}"), tools=[tool("weather", schema)]).calls
    assert json.loads(calls[0][1])["days"] == 3
    with pytest.raises(ApiError) as raised:
        model.prepare(tools=[TOOLS[1], tool("weather", schema, strict=True)])
    assert "tools.1.function.parameters: " in raised.value.body["error"]["message"]


def test_with_the_choice_none_a_model_sees_no_tools_and_begins_no_call(models):
    model, asked = models("hermes"), {"tools": [{"any": "thing"}], "tool_choice": "none"}
    assert model.prepare(**asked).requests[0].prompt == model.prepare().requests[0].prompt
    marker = model.dialogue.tokenizer.token_to_id("<tool_call>")
    assert model.answer("Hm", logit_bias={marker: 100}, **asked).content == "Hm"


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"tools": [tool('a" | "b')]}, "tools.0.function.name"),
        ({"tools": [TOOLS[0]] * 2}, "two tools are named weather"),
        ({"tools": [tool(f"t{n}") for n in range(129)]}, "at most 128"),
        ({"tools": [tool("a", TEXT)]}, "arguments are an object"),
        ({"tools": [tool("a", record(a={"$ref": "b.json"}))]}, "never fetched"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "names other"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "lacks the `name`"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
    ],
)
def test_a_faulty_request_is_refused_with_the_cause(models, asked, cause):
    with pytest.raises(ApiError) as raised:
        models("phi").prepare(**asked)
    assert (raised.value.status, cause in raised.value.body["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("{{ tools | tojson }}", "", None),
        ("c.function.arguments | tojson", "c.function.arguments | items | list", "in a syntax"),
        ("{{ c.function.name }}", "{{ c.function.name | replace('_', '') }}", "read back"),
        ("{{ c.function.arguments | tojson }}", "{ {{ c.function.arguments }} }", "in a syntax"),
        ("}}}\n</tool_call>", "}}}\n</tool_call></s>", "ends an answer"),
        ("m.content }}", "(m.content if m.role != 'tool' else '') }}", "a call's result"),
        ("in m.tool_calls", "in []", "neither writes calls nor shows one"),
    ],
)
def test_a_format_that_is_not_proven_gives_a_version_with_no_tools(tmp_path, old, new, note):
    family = FAMILIES["hermes"]
    source = write_source(tmp_path, family._replace(template=family.template.replace(old, new)))
    prompt, _ = prompt_for(source)
    assert (prompt.tool_calls, "tool_calls" in prompt.chat_template.settings) == (None, False)
    assert [note in each for each in prompt.notes if "tools" in each] == ([True] if note else [])
