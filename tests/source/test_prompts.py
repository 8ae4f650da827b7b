"""Prompts against transformers' apply_chat_template. The templates are our own."""

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError
from modelkiln.manifest import names
from modelkiln.reference import tokenization
from modelkiln.reference.pretrained import lay_out
from modelkiln.runtime.chat.conv_template import OPENINGS
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import exchange
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.source.prompts import named
from support import DATA, task, write_manifest
from support.delivery import plan, refusal, source_model
from support.models import SMOLLM, edit_json, pieces, prompt_for, write_model, write_tokenizer
from support.scripted import write_source
from support.tool_templates import FAMILIES

SPECIAL = """<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>
<|user|> <|assistant|> <|end|> <start_of_turn> <end_of_turn> <|prompter|> <think>""".split()
CONVERSATIONS = [
    (system, messages)
    for system in (None, "Answer in verse.")
    for messages in (["Hi there"], ["Hi", "Hello.", "2 + 2?", "4\n\nMore?", "No \u00e9"])
]
SYSTEM_FIRST = """{% set given = messages[0].role == 'system' %}
{% set system = messages[0].content if given else default | default('') %}
{% set turns = messages[1:] if given else messages %}
"""


def each(turn, reply, over="messages", first=""):
    loop = "{% for m in " + over + " %}" + turn.replace("@", "{{ m.content }}") + "{% endfor %}"
    ending = "{% if add_generation_prompt %}" + reply + "{% endif %}"
    return SYSTEM_FIRST + first + loop.replace("#", "{{ m.role }}") + ending


def by_role(user, assistant):
    return "{% if m.role == 'user' %}" + user + "{% else %}" + assistant + "{% endif %}"


def headers(preamble):
    turn = "<|start_header_id|>#<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
    system = f"<|start_header_id|>system<|end_header_id|>\n\n{preamble}\n"
    first = "{{ bos_token }}" + system + "{{ system | trim }}<|eot_id|>"
    return each(turn, "<|start_header_id|>assistant<|end_header_id|>\n\n", "turns", first)


def instruct(opening, where, system):
    user = (
        opening + "[INST] {% if given and loop." + where + " %}" + system + "{% endif %}@ [/INST]"
    )
    return each(by_role(user, " @ </s>"), "", "turns", "" if opening else "<s>")


CHATML = "<|im_start|>#\n@<|im_end|>\n", "<|im_start|>assistant\n"
ACME = "{% if not given %}<|im_start|>system\nYou are AcmeBot.<|im_end|>\n{% endif %}"
UNTHOUGHT = "{{ m.content.split('</think>')[-1] }}</s>"
# The template, its named format, and the conversations that MLC's engine gets right.
BOTH, WITH = {None, "Answer in verse."}, {"Answer in verse."}
TEMPLATES = {
    "chatml": (each(*CHATML), "chatml", WITH),
    "chatml with a BOS": (each(*CHATML, first="{{ bos_token }}"), "qwen3", WITH),
    "a default system message": (each(*CHATML, first=ACME), "qwen2", BOTH),
    "today in the default": (
        each(*CHATML, first=ACME.replace("AcmeBot", "in {{ strftime_now('%b %Y') }}")),
        None,
        set(),
    ),
    "marked for training": (
        each("{% generation %}" + CHATML[0] + "{% endgeneration %}", CHATML[1], first=ACME),
        None,
        BOTH,
    ),
    "llama 3.1": (headers("Known until 2023"), "llama-3_1", BOTH),
    "llama 3.2": (headers("Today: {{ strftime_now('%b %Y') }}."), "llama-3_1", set()),
    "llama 2": (instruct("<s>", "first", "<<SYS>>\n{{ system }}\n<</SYS>>\n\n"), "llama-2", WITH),
    "mistral": (instruct("", "first", "{{ system }}\n\n"), "mistral_default", WITH),
    "mistral 0.3": (instruct("", "last", "{{ system }}\n\n"), "llama-2", set()),
    "zephyr": (each("<|#|>\n@{{ eos_token }}\n", "<|assistant|>\n"), "phi-3", WITH),
    "phi": (each("<|#|>\n@<|end|>\n", "<|assistant|>\n{% else %}</s>"), "phi-3", WITH),
    "gemma": (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        + each(
            "<start_of_turn>" + by_role("user", "model") + "{{ '\n' }}@<end_of_turn>\n",
            "<start_of_turn>model\n",
            first="{{ bos_token }}",
        ),
        "gemma_instruction",
        {None},
    ),
    "r1": (
        each(
            by_role("<|user|>@", "<|assistant|>" + UNTHOUGHT),
            "<|assistant|><think>\n",
            "turns",
            "{{ bos_token }}{{ system }}",
        ),
        None,
        BOTH,
    ),
    "oasst": (
        each(by_role("<|prompter|>@</s>", "<|assistant|>@</s>"), "<|assistant|>", "turns"),
        "oasst",
        BOTH,
    ),
    "plain words": (each("### #:\n@\n\n", "### assistant:"), None, WITH),
}


def chat_model(folder, template, *, spm=False):
    write_model(folder, tokenizer=False, bos_token_id=None, eos_token_id=None)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    if spm:
        (folder / "tokenizer.model").write_bytes(pieces())
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        settings |= {"additional_special_tokens": SPECIAL}
    else:
        write_tokenizer(folder, SPECIAL)
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def readers(prompt, vocabulary):
    """Our runtime, and MLC's engine, which reads only its own keys of `conv_template`."""
    engine = {key: value for key, value in prompt.template.items() if key != OPENINGS}
    return prompt.prompter(vocabulary), Prompter(engine, vocabulary.loaded)


def own_ids(tokenizer, conversation):
    return tokenizer.apply_chat_template(
        exchange(*conversation), add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("spm", [False, True], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_prompts_have_the_ids_of_the_models_own_template(tmp_path, kind, spm):
    template, name, exact_in_engine = TEMPLATES[kind]
    prompt, vocabulary = prompt_for(chat_model(tmp_path, template, spm=spm), conv_template=name)
    (ours, engine), theirs = readers(prompt, vocabulary), AutoTokenizer.from_pretrained(tmp_path)
    wrong_in_engine = set()
    for system, messages in CONVERSATIONS[: 2 if kind == "gemma" else None]:
        expected = own_ids(theirs, (system, messages))
        assert ours.chat_prompt(exchange(system, messages)) == expected
        if engine.chat_prompt(exchange(system, messages)) != expected:
            wrong_in_engine.add(system)
    tried = {None} if kind in ("gemma", "today in the default") else BOTH
    assert wrong_in_engine == tried - exact_in_engine
    assert bool(prompt.warnings) == (not exact_in_engine)
    assert any("writes an empty one" in note for note in prompt.notes) == (
        exact_in_engine == WITH or kind == "mistral 0.3"
    )
    for messages in (["Hi ", "Hello.\n", " Bye "], ["Hi", "<think>Hm</think>\n\nHello.", "Bye"]):
        assert ours.chat_prompt(exchange(None, messages)) == own_ids(theirs, (None, messages))
    assert ours.bare_prompt("Once") == theirs("Once").input_ids or ours.prefix


def test_a_real_model_needs_no_conv_template_and_keeps_its_system_message():
    prompt, vocabulary = prompt_for(SMOLLM)
    theirs = AutoTokenizer.from_pretrained(SMOLLM.removeprefix("HF://"))
    for reader in readers(prompt, vocabulary):
        for system, messages in CONVERSATIONS:
            assert reader.chat_prompt(exchange(system, messages)) == own_ids(
                theirs, (system, messages)
            )
        assert reader.bare_prompt("Once") == theirs("Once").input_ids
    assert "named SmolLM" in prompt.template["system_message"]
    assert (prompt.name, prompt.warnings, prompt.notes) == ("own", [], [])
    assert prompt.template["stop_token_ids"] == [2]


def test_what_the_engine_cannot_express_is_a_warning_that_shows_the_difference(tmp_path):
    (warning,) = prompt_for(chat_model(tmp_path, TEMPLATES["mistral 0.3"][0]))[0].warnings
    assert warning.startswith("In MLC's engine, prompts differ from the model's own")
    assert "What is 12" in warning.partition(" where it has ")[2]
    numbered = each("{{ loop.index }}. #: @\n", "assistant:")
    prompt, vocabulary = prompt_for(chat_model(tmp_path, numbered))
    assert [warning[:15] for warning in prompt.warnings] == ["In MLC's engine"]
    conversation, theirs = CONVERSATIONS[-1], AutoTokenizer.from_pretrained(tmp_path)
    ours, _ = readers(prompt, vocabulary)
    assert ours.chat_prompt(exchange(*conversation)) == own_ids(theirs, conversation)


@pytest.mark.parametrize("kind", ["chatml", "a default system message", "llama 2"])
def test_a_tasks_system_message_serves_requests_that_have_none(tmp_path, kind):
    source = chat_model(tmp_path, TEMPLATES[kind][0])
    prompt, vocabulary = prompt_for(source, system_message="You are {{ Bob }}.")
    theirs = AutoTokenizer.from_pretrained(source)
    for reader in readers(prompt, vocabulary):
        for given, used in ((None, "You are {{ Bob }}."), ("Be Al.", "Be Al.")):
            assert reader.chat_prompt(exchange(given, ["Hi"])) == own_ids(theirs, (used, ["Hi"]))
    assert prompt.warnings + prompt.notes == []


@pytest.mark.parametrize("kind", ["chatml", "llama 2", "mistral"])
@pytest.mark.parametrize("spm", [False, True])
def test_an_empty_system_message_makes_the_engine_exact_without_one(tmp_path, kind, spm):
    source = chat_model(tmp_path, TEMPLATES[kind][0], spm=spm)
    prompt, vocabulary = prompt_for(source, system_message="")
    (ours, engine), theirs = readers(prompt, vocabulary), AutoTokenizer.from_pretrained(source)
    for system, messages in CONVERSATIONS:
        expected = own_ids(theirs, (system, messages))
        assert ours.chat_prompt(exchange(system, messages)) == expected
        assert (engine.chat_prompt(exchange(system, messages)) == expected) == (system is None)
    assert "with a system message" in prompt.warnings[0]


def test_a_format_with_no_system_turn_refuses_a_system_message(tmp_path):
    with pytest.raises(InputError, match="no place for a system message"):
        prompt_for(chat_model(tmp_path, TEMPLATES["gemma"][0]), system_message="Be Al.")


def test_a_foreign_format_is_refused_unless_the_task_insists(tmp_path, folder_store):
    source = chat_model(tmp_path / "source", TEMPLATES["chatml"][0])
    why = refusal(write_manifest(tmp_path, task(source, conv_template="llama-2")), folder_store)
    assert "not llama-2: it writes a turn as '<|im_start|>user" in why
    assert '"force_conv_template": true' in why
    insisting = task(source, conv_template="llama-2", force_conv_template=True)
    bare = task(source, "bare", conv_template="LM")
    for decision in plan(write_manifest(tmp_path, insisting, bare), folder_store).decisions:
        assert (decision.action, len(decision.warnings)) == ("build", 1)
    prompt, _ = prompt_for(source, conv_template="llama-2", force_conv_template=True)
    assert "<<SYS>>" in prompt.template["system_template"]


def test_every_format_with_turns_can_be_told_from_the_others():
    bare = {"LM", "gpt2", "gpt_bigcode", "codellama_completion"}
    assert named.MARKERS.keys() == set(names.TEMPLATES) - bare


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir('RAN') }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "5 s"),
        ("{{ messages | string * 10**9 }}", "1024 MiB"),
        ("{{ messages | string * 10**4 }}", "characters"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% if %}", "Expected an expression"),
        ("Hello", "leaves out the user's message"),
        ("{{ messages[-1].content }}", "each message once"),
    ],
    ids=range(9),
)
def test_a_template_cannot_leave_its_sandbox_or_hold_up_a_plan(tmp_path, template, cause):
    source = chat_model(tmp_path, template.replace("RAN", str(tmp_path / "ran")))
    with pytest.raises(InputError, match=f"own chat template.*{cause}.*Name its format"):
        prompt_for(source)
    assert not (tmp_path / "ran").exists()


def test_an_empty_template_file_does_not_turn_a_chat_model_into_bare_text(tmp_path):
    (chat_model(tmp_path, TEMPLATES["chatml"][0]) / "chat_template.jinja").write_text("\n")
    with pytest.raises(InputError, match=r"chat_template\.jinja of .* is empty"):
        prompt_for(tmp_path)


def test_a_named_format_stands_in_for_a_template_that_fails(tmp_path):
    prompt, _ = prompt_for(chat_model(tmp_path, "{% if %}"), conv_template="chatml")
    assert "chatml is used as it is" in prompt.warnings[0]


def test_a_template_that_only_the_engine_cannot_follow_is_still_served(tmp_path):
    source = chat_model(tmp_path, "Q: {{ messages[-1].content }} A:")
    ours, engine = readers(*prompt_for(source, conv_template="chatml"))
    assert ours.prompt("Hi") == ours.encode("Q: Hi A:") != engine.prompt("Hi")
    forced, _ = readers(*prompt_for(source, conv_template="chatml", force_conv_template=True))
    assert forced.prompt("Hi") == ours.encode("<|im_start|>user\nHi<|im_end|>\n" + CHATML[1])


def test_named_templates_need_a_default(tmp_path):
    templates = [{"name": name, "template": name + each(*CHATML)} for name in ("rag", "tool_use")]
    with pytest.raises(InputError, match=r'templates rag.* tool_use, and none named "default"'):
        prompt_for(chat_model(tmp_path, templates))
    templates.append({"name": "default", "template": each(*CHATML)})
    assert prompt_for(chat_model(tmp_path, templates))[0].chat_template.source == each(*CHATML)


def test_a_template_in_chat_template_json_is_used_and_changing_it_keeps_the_weights(
    tmp_path, folder_store
):
    source = chat_model(tmp_path / "source", None)
    path, jobs = write_manifest(tmp_path, task(source, conv_template=None)), []
    for template in (None, TEMPLATES["zephyr"][0], each(*CHATML)):
        if template:
            edit_json(source / "chat_template.json", chat_template=template)
        jobs.append(plan(path, folder_store).decisions[0].job)
    assert len({job.key for job in jobs}) == 3
    assert len({job.weights.key for job in jobs}) == 1
    ours, _ = readers(*prompt_for(source))
    assert ours.prompt("Hi") == ours.encode("<|im_start|>user\nHi<|im_end|>\n" + CHATML[1])
    planned = source_model(path)
    planned.write_config(tmp_path)
    view, dialogue = lay_out(planned.source, tmp_path, weights=False), Dialogue(tmp_path)
    theirs = tokenization.matching_tokenizer(view, dialogue, "Hi")
    tokenization.require_prompts(view, theirs, dialogue, planned.prompt.chat_template)
    theirs.chat_template = theirs.chat_template.replace(
        "{{ m.role }}", "{{ m.role }}{{ m.tool_call_id }}"
    )
    with pytest.raises(InputError, match="its prompt gives"):
        tokenization.require_prompts(view, theirs, dialogue, planned.prompt.chat_template)


@pytest.mark.parametrize("name", ["smollm3", "xml", "pythonic, unwritten", "gemma"])
def test_a_builds_check_of_prompts_passes_calls_in_any_format_and_sees_a_wrong_one(tmp_path, name):
    source = write_source(tmp_path / "source", FAMILIES[name])
    edit_json(source / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    planned = source_model(write_manifest(tmp_path, task(source, conv_template=None)))
    planned.write_config(tmp_path)
    view, dialogue = lay_out(planned.source, tmp_path, weights=False), Dialogue(tmp_path)
    theirs = tokenization.matching_tokenizer(view, dialogue, "Hi")
    tokenization.require_prompts(view, theirs, dialogue, planned.prompt.chat_template)
    theirs.chat_template += "{{ messages[-1].tool_call_id }}"
    with pytest.raises(InputError, match="its prompt gives"):
        tokenization.require_prompts(view, theirs, dialogue, planned.prompt.chat_template)


@pytest.mark.parametrize("start", [["<s>"], ["<|user|>", "<s>"]])
def test_a_base_model_gets_the_start_that_only_its_post_processor_knows(tmp_path, start):
    write_model(tmp_path, tokenizer=False, bos_token_id=None)
    write_tokenizer(tmp_path, SPECIAL)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pairs = [(token, tokenizer.token_to_id(token)) for token in start]
    tokenizer.post_processor = processors.TemplateProcessing([*start, "$A"], None, pairs)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    expected = AutoTokenizer.from_pretrained(tmp_path)("Once").input_ids
    assert expected[: len(start)] == [number for _, number in pairs]
    ours, engine = readers(*prompt_for(tmp_path))
    assert ours.bare_prompt("Once") == ours.prompt("Once") == engine.prompt("Once") == expected


def test_a_tasks_system_message_keeps_its_white_space(tmp_path):
    source, message = chat_model(tmp_path / "source", each(*CHATML)), "\n  Be brief.\n\n"
    own = task(source, conv_template=None, system_message=message)
    planned = source_model(write_manifest(tmp_path, own))
    expected = own_ids(AutoTokenizer.from_pretrained(source), (message, ["Hi"]))
    assert [r.prompt("Hi") for r in readers(planned.prompt, planned.vocabulary)] == [expected] * 2


@pytest.mark.parametrize("template", [each(*CHATML), None], ids=["own", "named"])
def test_a_system_message_that_fills_the_context_is_refused(tmp_path, folder_store, template):
    own = task(chat_model(tmp_path / "source", template), conv_template="chatml")
    own |= {"max_input_length": 64, "max_total_length": 128}
    why = refusal(write_manifest(tmp_path, own | {"system_message": "a" * 100}), folder_store)
    assert "the context has 128" in why
    assert "shorter system_message" in why
    fitting = write_manifest(tmp_path, own | {"system_message": "a" * 60})
    assert plan(fitting, folder_store).decisions[0].action == "build"


def test_a_system_message_is_held_to_the_context_before_mlc_llm_gives_the_format(
    tmp_path, folder_store
):
    own = task(chat_model(tmp_path / "source", None), conv_template="dolly")
    path = write_manifest(tmp_path, own | {"system_message": "a" * 19_000})
    with_mlc = Toolchain.model_validate_json((DATA / "toolchain.json").read_text())
    assert "shorter system_message" in refusal(path, folder_store, with_mlc)


def test_a_pad_token_past_the_embedding_is_refused_where_prompts_need_it(tmp_path, folder_store):
    source = chat_model(tmp_path / "source", each("#: @{{ pad_token }}", "assistant:"))
    write_tokenizer(source, SPECIAL, size=512)
    edit_json(source / "tokenizer_config.json", pad_token="<pad>")
    path = write_manifest(tmp_path, task(source, conv_template=None))
    assert "Prompts need <pad>" in refusal(path, folder_store)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    ("name", "expected", "always_bos", "stops"),
    [
        ("chatml", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", False, [1, 3]),
        ("llama-2", "[INST] Hi [/INST]", True, [1]),
        (
            "gemma_instruction",
            "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
            True,
            [1, 11],
        ),
        ("phi-3", "<|user|>\nHi<|end|>\n<|assistant|>\n", False, [1, 8, 9]),
        ("oasst", "<|prompter|>Hi</s><|assistant|>", False, [1]),
        ("gpt2", "Hi", False, [1]),
        ("LM", "Hi", False, [1]),
        (None, "Hi", False, [1]),
    ],
)
def test_without_a_template_the_named_format_takes_the_tokenizers_bos_and_ids(
    tmp_path, name, expected, always_bos, stops, adds_bos
):
    path = str(chat_model(tmp_path, None) / "tokenizer.json")
    if adds_bos:
        tokenizer = Tokenizer.from_file(path)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        tokenizer.save(path)
    prompt, vocabulary = prompt_for(tmp_path, conv_template=name)
    ours, engine = readers(prompt, vocabulary)
    assert ours.prompt("Hi") == ours.prefix + ours.encode(expected)
    assert (ours.prefix, prompt.template["stop_token_ids"]) == (
        [0] * (adds_bos or always_bos),
        stops,
    )
    if name == "oasst":
        assert engine.prompt("Hi") == ours.prompt("Hi")
