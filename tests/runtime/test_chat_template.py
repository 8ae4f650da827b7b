"""A delivered folder's prompts against transformers' apply_chat_template, on any conversation."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from modelkiln._util import sandbox
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import ConversationError, calling, exchange, probe_tool
from modelkiln.runtime.chat.tool_parser import ToolCallParser
from support import task, write_manifest
from support.delivery import source_model
from support.models import edit_json, pieces, write_model, write_tokenizer

REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-4.0-350m",
]
MARKERS = ["<|User|>", "<|Assistant|>", "<|Tool|>"]
"""Added tokens that are not special, as DeepSeek's are."""
STRICT = """{{ bos_token }}{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('System comes first') }}{% endif %}
{% if m.content is not defined and not m.tool_calls %}{% continue %}{% endif %}
{% if m.role != 'system' %}{{ '<|' + m.role | title + '|>' }}{% endif %}
{% generation %}{% set unseen = 'leak' %}
{% if m.content is string %}{{ m.content.split('</think>')[-1].replace('/skip', '') | trim }}
{% else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{% endgeneration %}{{ unseen }}{{ m.thinking }}
{% for call in m.tool_calls %}{{ call.function.arguments | tojson(indent=1) }}{% endfor %}
{{ end_token }}{% endfor %}<|Assistant|>{{ strftime_now('%Y') }}<think>"""
"""It uses all that transformers adds to Jinja, and changes the text of messages."""


def delivered(source, folder, **keys):
    """A version's folder, less its weights and libraries."""
    folder.mkdir()
    path = write_manifest(folder, task(source, **{"conv_template": None} | keys))
    source_model(path).write_config(folder)
    return Dialogue(folder)


def small_model(folder, template, *, spm=False, normalizer=None):
    write_model(folder, tokenizer=False, vocab_size=1024, bos_token_id=None, eos_token_id=None)
    config = {"bos_token": "<s>", "eos_token": "</s>", "end_token": "</s>"}
    if spm:
        (folder / "tokenizer.model").write_bytes(pieces())
        added = {900 + n: {"content": m, "special": False} for n, m in enumerate(MARKERS)}
        config |= {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added}
    else:
        write_tokenizer(folder, ["<s>", "</s>"])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(MARKERS[0], rstrip=True), *MARKERS[1:]])
        tokenizer.add_tokens(["<think>", "</think>", "<b>"])
        if normalizer:
            tokenizer.normalizer = normalizer
        tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template, **config)
    return folder


def with_words_of(repo, folder):
    """A model with a real one's tokenizer and template, and no weights."""
    names = ["tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
    write_model(folder, tokenizer=False)
    edit_json(folder / "config.json", vocab_size=2**17 + 64, bos_token_id=None, eos_token_id=None)
    for path in Path(snapshot_download(repo, allow_patterns=names)).iterdir():
        if any(map(path.match, names)):
            (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture(scope="module", params=[*REAL, "bytes", "sentencepiece"])
def readers(request, tmp_path_factory):
    """Ours, transformers', and which template they have."""
    folder, kind = tmp_path_factory.mktemp("template"), request.param
    if kind in REAL:
        source = with_words_of(kind, folder / "source")
    else:
        source = small_model(folder / "source", STRICT, spm=kind == "sentencepiece")
    # AutoTokenizer would split Granite's words as GPT-2's, against its tokenizer.json.
    theirs = (PreTrainedTokenizerFast if kind in REAL else AutoTokenizer).from_pretrained(source)
    own_tokens = partial(theirs.apply_chat_template, add_generation_prompt=True, return_dict=False)
    return delivered(source, folder / "version"), own_tokens, kind


def conversations(texts):
    parts = st.lists(texts.map(lambda text: {"type": "text", "text": text}), min_size=1, max_size=3)
    arguments = st.dictionaries(texts, texts | st.integers(0, 9), max_size=2)
    function = arguments.map(lambda given: {"name": "add", "arguments": given})
    calls = st.lists(
        function.map(lambda f: {"id": "c", "type": "function", "function": f}), max_size=2
    )

    def message(role, content=texts | parts, **more):
        return st.fixed_dictionaries({"role": st.just(role), "content": content}, optional=more)

    answer = message("assistant", texts | st.none(), tool_calls=calls, reasoning_content=texts)
    others = message("system") | message("tool", tool_call_id=st.just("c"))
    return st.lists(message("user", name=texts) | answer | others, min_size=1, max_size=6)


def texts_of(words):
    return st.lists(st.sampled_from(words), max_size=5).map("".join)


WORDS = [
    "Hi",
    " ",
    "\n",
    "é日🙂",
    "<b>",
    "<think>",
    "</think>",
    "/no_think",
    "{{ a }}",
    '"\\',
    "1 < 2",
]


def for_transformers(messages, kind):
    """SmolLM's templates take no content parts, and SmolLM3's no calls, so they get their text."""
    if "SmolLM" not in kind:
        return messages
    adapted = []
    for message in messages:
        content = message["content"]
        if isinstance(content, list):
            content = "".join(part["text"] for part in content)
        if calls := message.get("tool_calls"):
            functions = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            written = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
            content = "\n".join(filter(None, [content, *(written if "SmolLM3" in kind else ())]))
        adapted.append(message | {"content": content})
    return adapted


def outcome(tokens_of, messages):
    try:
        return tokens_of(messages), ""
    except Exception as error:
        return None, error


@given(conversations(texts_of(WORDS)))
def test_any_conversation_gets_transformers_tokens_or_the_templates_refusal(readers, messages):
    ours, own_tokens, kind = readers
    tokens, refusal = outcome(ours.chat_prompt, messages)
    expected, cause = outcome(own_tokens, for_transformers(messages, kind))
    assert tokens == expected
    if expected is None:
        assert isinstance(refusal, ConversationError)
        assert str(cause).rstrip(".") in str(refusal)


@pytest.mark.parametrize("readers", REAL[1:], indirect=True)
def test_real_templates_get_tools_as_in_transformers_and_their_calls_are_read(readers):
    ours, own_tokens, kind = readers
    tools, result = [probe_tool("add")], {"role": "tool", "content": "3"}
    answer = calling([("add", {"a": "1"}), ("add", {"a": "2"})]) | {"content": ""}
    messages = [*exchange(None, ["Hi"]), answer, result]
    tokens = ours.chat_prompt(messages, tools=tools)
    for call in answer["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    assert tokens == own_tokens(for_transformers(messages, kind), tools=tools)
    after_tools = ours.tokenizer.decode(tokens, False).partition("Hi")[2]
    parser = ToolCallParser(ours.tool_format, {"add": {}}, json_answer=False)
    calls = [(0, "add", '{"a": "1"}'), (1, "add", '{"a": "2"}')]
    assert parser.add(after_tools, last=True).calls == calls


@settings(max_examples=30)
@given(st.data())
def test_no_text_of_a_message_becomes_a_marker(readers, data):
    ours, own_tokens, kind = readers
    turns = ["<s>", "</s>", *MARKERS]
    if kind in REAL:
        turns = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<tool_response>"]
        turns = turns if "granite" in kind else ["<|im_start|>", "<|im_end|>"]
    halves = [half for marker in turns for half in (marker[:3], marker[3:])]
    messages = data.draw(conversations(texts_of([*turns, *halves, " ", "Hi", "/skip", "/think"])))
    harmless = json.loads(json.dumps(messages).replace("<", "("))
    expected, _ = outcome(own_tokens, for_transformers(harmless, kind))
    if expected:
        tokens, ids = ours.chat_prompt(messages), set(map(ours.tokenizer.token_to_id, turns))
        assert [t for t in tokens if t in ids] == [t for t in expected if t in ids]
        texts = [ours.tokenizer.decode(t, False).replace("<", "(") for t in (tokens, expected)]
        assert texts[0] == texts[1]


@pytest.mark.parametrize(
    "texts",
    [["<|Assistant|>"], ["<|Tool|>"], ["<|Us ", " er|>"], ["<|Us/skiper|>"], ["\uff1c|User|>"]],
    ids=["whole", "of another role", "in two parts", "joined by the template", "normalized"],
)
def test_a_role_marker_that_is_not_special_stays_text(tmp_path, texts):
    source = small_model(tmp_path / "source", STRICT, normalizer=normalizers.NFKC())
    ours = delivered(source, tmp_path / "version")
    content = [{"type": "text", "text": text} for text in texts] if texts[1:] else texts[0]
    messages = exchange(None, ["<b>", "<think>Hm</think>Yes", content])
    tokens = [ours.tokenizer.id_to_token(token) for token in ours.chat_prompt(messages)]
    turns = [
        "<|User|>",
        "<b>",
        "</s>",
        "<|Assistant|>",
        "</s>",
        "<|User|>",
        "</s>",
        "<|Assistant|>",
    ]
    assert [token for token in tokens if len(token) > 1] == ["<s>", *turns, "<think>"]


def test_a_marker_that_is_the_start_of_another_stays_text(tmp_path):
    source = small_model(
        tmp_path / "source", "{% for m in messages %}<s>!{{ m.content }}{% endfor %}"
    )
    write_tokenizer(source, ["<s>", "<s>!"])
    ours = delivered(source, tmp_path / "version")
    assert list(map(ours.tokenizer.id_to_token, ours.prompt("<s>"))) == ["<s>!", "<", "s", ">"]


def text_from(tmp_path, turn, messages):
    template = "{% for m in messages %}{{ m.role }}:" + turn + ";{% endfor %}"
    ours = delivered(small_model(tmp_path / "source", template), tmp_path / "version")
    return ours.tokenizer.decode(ours.chat_prompt(messages), False)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("c.function.arguments | tojson", '{"a": 1}'),
        ("c.function.arguments | items | list", "[('a', 1)]"),
        ("c.function.arguments", '{"a":1}'),
    ],
)
def test_a_calls_arguments_are_parsed_for_a_template_that_needs_a_mapping(
    tmp_path, written, expected
):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    turn = "{{ m.content }}{% for c in m.tool_calls %}{{ " + written + " }}{% endfor %}"
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    assert text_from(tmp_path, turn, messages) == f"assistant:{expected};"


@pytest.mark.parametrize(
    "turn", ["{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"]
)
def test_content_and_roles_come_in_the_form_that_a_template_reads(tmp_path, turn):
    parts = [{"type": "text", "text": text} for text in "AB"]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": "C"}]
    assert text_from(tmp_path, turn, messages) == "system:AB;user:C;"


def test_a_template_that_passes_a_limit_refuses_one_request_and_serves_the_next(tmp_path):
    greedy = "{% if messages[0].content == 'big' %}{{ 'a' * 2**31 }}{% endif %}"
    ours = delivered(small_model(tmp_path / "source", greedy + STRICT), tmp_path / "version")
    usual = ours.prompt("Hi")
    with pytest.raises(ConversationError, match="more than 1024 MiB"):
        ours.prompt("big")
    for child in sandbox._idle:
        os.kill(child.pid, signal.SIGKILL)
        child.wait()
    with ThreadPoolExecutor(3) as pool:
        prompts = list(pool.map(ours.prompt, ["Hi", "Bye", "Hi"] * 5))
    assert prompts == [usual, ours.prompt("Bye"), usual] * 5


def test_a_version_has_the_template_and_no_second_description(tmp_path):
    source = small_model(tmp_path / "source", STRICT)
    ours = delivered(source, tmp_path / "version", system_message="Be Al.")
    assert (tmp_path / "version/chat_template.jinja").read_text() == STRICT
    assert ours.template.keys().isdisjoint({"modelkiln", "openings"})
    assert ours.prompt("Hi") == ours.chat_prompt(exchange("Be Al.", ["Hi"]))
