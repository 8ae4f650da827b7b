"""The formats that `conv_template` can name. They serve a model that has no template."""

from dataclasses import replace

from modelkiln.runtime.chat.conv_template import SYSTEM
from modelkiln.source.prompts.form import Form
from modelkiln.source.vocabulary import Vocabulary

_END = "<|endoftext|>"


def _alike(start: str, end: str, *stops: str, assistant: str = "assistant") -> Form:
    """A format whose turns differ only in their role, which goes in place of `{}`."""
    user = start.format("user")
    return Form(
        with_system=start.format("system") + SYSTEM + end + user,
        without_system=user,
        user=user,
        after_user=end,
        assistant=start.format(assistant),
        after_assistant=end,
        stops=(end.strip(), *stops),
    )


_CHATML = _alike("<|im_start|>{}\n", "<|im_end|>\n", _END)
_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
_BARE = Form(with_system=SYSTEM, without_system=None)
FORMS = {
    "chatml": _CHATML,
    "qwen2": _CHATML,
    "llama-3_1": replace(
        _alike(_HEADER, "<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"),
        bos=True,
        tool=_HEADER.format("ipython"),
    ),
    "llama-2": Form(
        with_system=f"[INST] <<SYS>>\n{SYSTEM}\n<</SYS>>\n\n",
        without_system="[INST] ",
        bos=True,
        user="<s>[INST] ",
        after_user=" [/INST]",
        before_earlier_answer=" ",
        after_assistant=" </s>",
        tool="[INST] ",
        stops=("</s>", "[INST]"),
    ),
    "gemma_instruction": replace(
        _alike("<start_of_turn>{}\n", "<end_of_turn>\n", assistant="model"),
        with_system=None,
        bos=True,
    ),
    "phi-3": _alike("<|{}|>\n", "<|end|>\n", "</s>", _END, "<|assistant|>"),
    "oasst": Form(
        with_system=f"<|system|>{SYSTEM}{_END}<|prompter|>",
        without_system="<|prompter|>",
        user="<|prompter|>",
        after_user=_END,
        assistant="<|assistant|>",
        after_assistant=_END,
        stops=(_END,),
    ),
    "gpt2": _BARE,
    "LM": _BARE,
}
_BY_MARKER = {
    "<|im_start|>": "chatml chatml_nosystem hermes2_pro_llama3 hermes3_llama-3_1 qwen2 qwen3 "
    "qwen3_5 qwen3_5_nothink neural_hermes_mistral open_hermes_mistral",
    "<|start_header_id|>": "llama-3 llama-3_1",
    "<|header_start|>": "llama-4",
    "[INST]": "llama-2 codellama_instruct mistral_default ministral3 ministral3_reasoning",
    "<start_of_turn>": "gemma_instruction gemma3_instruction",
    "<|user|>": "phi-3 phi-3-vision phi-4 olmo olmo2 stablelm stablelm-2 stablelm-3b "
    "tinyllama_v1_0",
    "<|prompter|>": "oasst",
    "<\uff5cUser\uff5c>": "deepseek_r1_llama deepseek_r1_qwen deepseek_v3",
    "<|USER_TOKEN|>": "aya-23",
    "<extra_id_1>": "nemotron",
    "<human>": "redpajama_chat",
    "User:": "deepseek deepseek_v2 gorilla llava rwkv_world wizardlm_7b",
    "Human:": "orion",
    "Instruct": "dolly gorilla-openfunctions-v2 phi-2 wizard_coder_or_math",
    "\u95ee": "glm",
    "\u6307\u793a": "llm-jp",
}
MARKERS = {name: marker for marker, names in _BY_MARKER.items() for name in names.split()}
"""What opens a user's turn in each of mlc-llm's formats. The others have no turns."""
ONLY_MLCS = (
    "gorilla gorilla-openfunctions-v2 ministral3 ministral3_reasoning qwen3_5_nothink".split()
)
"""mlc-llm's formats that call functions or stop thinking, unlike the model's own template."""


def form_for(name: str, vocabulary: Vocabulary) -> Form:
    form, eos = FORMS[name], vocabulary.settings.named.get("eos")
    if name != "oasst":
        return form
    # Open Assistant ends a turn with the model's EOS, and only its later models know a system turn.
    end = eos if eos and _END not in vocabulary.ids else _END
    system = str(form.with_system).replace(_END, end) if "<|system|>" in vocabulary.ids else None
    return replace(form, with_system=system, after_user=end, after_assistant=end, stops=(end,))
