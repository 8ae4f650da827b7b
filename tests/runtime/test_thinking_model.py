"""`kiln serve` and `kiln chat`, with a model that has a template, thinks, and has defaults."""

import json
import shutil

import openai
import pytest

from modelkiln.source.lorem import LoremSource
from support import kiln
from support.serving import ask, pulled, serving

pytestmark = pytest.mark.xdist_group("thinking_model")
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.content == 'Refuse' %}{{ raise_exception('Not that') }}{% endif %}"
    "{{ m.role }}: {{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.id }}{% endfor %}"
    "{{ m.tool_call_id or '' }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is not false %}{{ '<think>\n' }}{% endif %}{% endif %}"
)
AMET = 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its third word is </think>. Its defaults end it after five words, and skip "amet"."""
    home, lorem = tmp_path_factory.mktemp("thinker"), LoremSource()
    source = shutil.copytree(lorem.fetch([]), home / "source")
    words = (source / "tokenizer.json").read_text().replace('\u0120dolor"', '</think>"')
    (source / "tokenizer.json").write_text(words)
    config = {"chat_template": TEMPLATE, "eos_token": "</s>"}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    defaults = {"do_sample": True, "temperature": 9.0, "top_k": 1, "max_new_tokens": 5}
    defaults |= {"eos_token_id": 2, "sequence_bias": [[[AMET - 1, AMET + 1], 50.0]]}
    (source / "generation_config.json").write_text(json.dumps(defaults))
    return pulled(home, source, conv_template=None)


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as client:
        yield client


def test_the_versions_defaults_apply_until_a_request_replaces_them(client):
    assert ask(client, "Hi", temperature=None).choices[0].message.content == " sit consectetur"
    reply = ask(client, "Hi", max_tokens=6, extra_body={"sequence_bias": []})
    assert reply.choices[0].message.content == " sit amet consectetur"


def test_thinking_that_the_prompt_opened_is_reasoning_content_whole_and_streamed(client):
    assert ask(client, "Hi").choices[0].message.reasoning_content == " Lorem ipsum"
    deltas = [chunk.choices[0].delta for chunk in ask(client, "Hi", stream=True)]
    assert [(getattr(delta, "reasoning_content", ""), delta.content) for delta in deltas] == [
        (" Lorem", ""),
        (" ipsum", ""),
        ("", " sit"),
        ("", " consectetur"),
        ("", ""),
    ]


def test_a_request_turns_thinking_off_and_is_refused_a_degree_of_it(client):
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert (
            ask(client, "Hi", max_tokens=1, extra_body=off).choices[0].message.content == " Lorem"
        )
    with pytest.raises(openai.BadRequestError, match="has only none, medium"):
        ask(client, "Hi", reasoning_effort="high")


def test_tool_calls_their_results_and_a_later_system_message_reach_the_template(client):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "7", "tool_call_id": "c1"},
        {"role": "system", "content": "Go"},
    ]
    a_token_a_letter = "user: Hi$assistant: c1$tool: 7c1$system: Go$assistant: <think>\n"
    assert ask(client, messages).usage.prompt_tokens == len(a_token_a_letter)
    with pytest.raises(openai.BadRequestError, match="Not that"):
        ask(client, "Refuse")


def test_kiln_chat_has_the_defaults_too_and_thinks_on_stderr(folder):
    done = kiln("chat", folder, "Hi")
    assert (done.stdout, " Lorem ipsum\n" in done.stderr) == (" sit consectetur\n", True)
