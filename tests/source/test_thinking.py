"""Reasoning models' prompts, against transformers. The templates are our own."""

import pytest
from transformers import AutoTokenizer

from modelkiln.errors import InputError
from modelkiln.runtime.chat.messages import ConversationError, exchange
from modelkiln.runtime.chat.prompter import Prompter
from support import task, write_manifest
from support.delivery import deliver, measuring, plan
from support.models import edit_json, prompt_for, write_model, write_tokenizer

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
UNTHOUGHT = "m.content.split('</think>')[-1]"
SWITCHED = TURNS.replace("CONTENT", UNTHOUGHT + ".lstrip('\n')") + REPLY.replace(
    "OPENING", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
ALWAYS = TURNS.replace("CONTENT", UNTHOUGHT) + REPLY.replace("OPENING", "<think>\n")
NEVER = TURNS.replace("CONTENT", "m.content") + REPLY.replace("OPENING", "")
HISTORIES = [["Hi"], ["Hi", "<think>\nHm.\n</think>\n\nHello.", "2?", "So.</think>Two.", "Bye"]]


def model(folder, template):
    write_model(folder, "qwen3")
    write_tokenizer(folder, ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=template,
        tokenizer_class="PreTrainedTokenizerFast",
    )
    return folder


def assert_as_its_own(source, name, thinking):
    prompt, vocabulary = prompt_for(source, thinking=thinking)
    ours = prompt.prompter(vocabulary)
    theirs = AutoTokenizer.from_pretrained(name)
    switches = {} if thinking is None else {"enable_thinking": thinking}
    for system in (None, "Be brief."):
        for history in HISTORIES:
            messages = exchange(system, history)
            assert ours.chat_prompt(messages) == theirs.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **switches
            )
    return prompt, vocabulary


@pytest.mark.parametrize(
    ("template", "thinking", "ending"),
    [
        (SWITCHED, None, "assistant\n"),
        (SWITCHED, True, "assistant\n"),
        (SWITCHED, False, "</think>\n\n"),
        (ALWAYS, True, "<think>\n"),
        (NEVER, False, "assistant\n"),
    ],
)
def test_thinking_is_dropped_and_switched_as_the_model_does(tmp_path, template, thinking, ending):
    prompt, vocabulary = assert_as_its_own(model(tmp_path, template), tmp_path, thinking)
    assert prompt.warnings == []
    engine = Prompter(prompt.template, vocabulary.loaded)
    seen = engine.tokenizer.decode(engine.chat_prompt(exchange(None, HISTORIES[1])), False)
    assert (seen.endswith(ending), "Hm." in seen) == (True, template == NEVER)
    assert any("line breaks" in note for note in prompt.notes) == (template == ALWAYS)


@pytest.mark.parametrize("thinking", [None, False])
def test_smollm3_gets_its_own_prompts_in_either_mode(thinking):
    prompt, _ = assert_as_its_own(f"HF://{SMOLLM3}", SMOLLM3, thinking)
    assert ("/no_think" in prompt.template["system_template"]) == (thinking is False)
    assert [warning[:29] for warning in prompt.warnings] == ["In MLC's engine, prompts have"]


@pytest.mark.parametrize(
    ("template", "keys", "cause"),
    [
        (ALWAYS, {"thinking": False}, "no switch that turns thinking off"),
        (NEVER, {"thinking": True}, "no switch that turns thinking on"),
        (SWITCHED, {"thinking": False, "conv_template": "LM"}, "the format LM takes its place"),
    ],
)
def test_a_switch_that_would_do_nothing_is_refused(tmp_path, template, keys, cause):
    with pytest.raises(InputError, match=cause):
        prompt_for(model(tmp_path, template), **keys)


def test_a_request_sets_the_variables_that_a_template_reads_and_no_others(tmp_path):
    def ending(template, variables, **keys):
        prompt, vocabulary = prompt_for(model(tmp_path, template), **keys)
        ours = prompt.prompter(vocabulary)
        return ours.tokenizer.decode(ours.chat_prompt(exchange(None, ["Hi"]), variables), False)

    on, off = {"enable_thinking": True}, {"enable_thinking": False}
    assert ending(SWITCHED, off).endswith("</think>\n\n")
    assert ending(SWITCHED, on, thinking=False).endswith("assistant\n")
    assert ending(NEVER, off) == ending(NEVER, {})
    assert ending(ALWAYS, on) == ending(ALWAYS, {})
    for template, variables in ((ALWAYS, off), (NEVER, on), (NEVER, {"messages": []})):
        with pytest.raises(ConversationError, match=f"no variable '{next(iter(variables))}'"):
            ending(template, variables)


def test_a_build_is_checked_with_the_switch_and_rebuilt_without_it(tmp_path, folder_store):
    own = task(model(tmp_path / "source", SWITCHED), conv_template=None)
    with measuring():
        done = deliver(write_manifest(tmp_path, own | {"thinking": False}), folder_store)
    assert not done.failures
    (decision,) = plan(write_manifest(tmp_path, own), folder_store).decisions
    assert (decision.action, decision.job.reuse_weights) == ("build", True)


def test_a_distill_that_names_llama_2s_tokenizer_for_llama_3s_file_is_built(tmp_path, folder_store):
    source = write_model(tmp_path / "source")
    edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    with measuring():
        assert not deliver(write_manifest(tmp_path, task(source)), folder_store).failures


def test_earlier_thinking_becomes_a_part_for_a_template_that_reads_it_only_so(tmp_path):
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else OTHER }}{% endfor %}{% endif %}"
    )
    messages = exchange(None, ["Hi", "Hello.", "Bye"])
    messages[1]["reasoning_content"] = "Hm."
    for other, expected in (
        ("'[THINK]' + p.thinking + '[/THINK]'", "[THINK]Hm.[/THINK]Hello."),
        ("p | tojson", "Hello."),
        ("raise_exception('Only text')", "Hello."),
    ):
        template = NEVER.replace("{{ m.content }}", parts.replace("OTHER", other))
        prompt, vocabulary = prompt_for(model(tmp_path, template))
        tokens = prompt.prompter(vocabulary).chat_prompt(messages)
        assert f"assistant\n{expected}<|im_end|>" in vocabulary.loaded.decode(tokens, False)
