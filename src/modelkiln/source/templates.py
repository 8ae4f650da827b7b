"""Chat templates in the engine's format. Their token ids always come from the model's tokenizer."""

from dataclasses import dataclass
from typing import Any

from modelkiln.source.vocabulary import Vocabulary

SYSTEM = "{system_message}"
_DEFAULT_SYSTEM = "You are a helpful assistant."


@dataclass(frozen=True)
class Template:
    system: str = SYSTEM
    user: str = ""
    assistant: str = ""
    tool: str | None = None
    after_role: str = ""
    after_turn: tuple[str, ...] = ("",)
    role_after_system: bool = True
    bos: bool = False
    stops: tuple[str, ...] = ()
    marker: str | None = None
    """What a model's own chat template contains, if it is of this kind."""


_CHATML = Template(
    f"<|im_start|>system\n{SYSTEM}<|im_end|>\n",
    "<|im_start|>user",
    "<|im_start|>assistant",
    after_role="\n",
    after_turn=("<|im_end|>\n",),
    stops=("<|im_end|>", "<|endoftext|>"),
    marker="<|im_start|>",
)
TEMPLATES = {
    "chatml": _CHATML,
    "qwen2": _CHATML,
    "llama-3_1": Template(
        f"<|start_header_id|>system<|end_header_id|>\n\n{SYSTEM}<|eot_id|>",
        "<|start_header_id|>user",
        "<|start_header_id|>assistant",
        "<|start_header_id|>ipython",
        after_role="<|end_header_id|>\n\n",
        after_turn=("<|eot_id|>",),
        bos=True,
        stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
        marker="<|start_header_id|>",
    ),
    "llama-2": Template(
        f"[INST] <<SYS>>\n{SYSTEM}\n<</SYS>>\n\n",
        "<s>[INST]",
        "[/INST]",
        "[INST]",
        after_role=" ",
        after_turn=(" ", " </s>"),
        role_after_system=False,
        bos=True,
        stops=("</s>", "[INST]"),
        marker="[INST]",
    ),
    "gemma_instruction": Template(
        user="<start_of_turn>user",
        assistant="<start_of_turn>model",
        after_role="\n",
        after_turn=("<end_of_turn>\n",),
        bos=True,
        stops=("<end_of_turn>",),
        marker="<start_of_turn>",
    ),
    "phi-3": Template(
        f"<|system|>\n{SYSTEM}",
        "<|user|>",
        "<|assistant|>",
        after_role="\n",
        after_turn=("<|end|>\n",),
        bos=True,
        stops=("</s>", "<|endoftext|>", "<|assistant|>", "<|end|>"),
        marker="<|user|>",
    ),
    "oasst": Template(
        user="<|prompter|>",
        assistant="<|assistant|>",
        after_role=": ",
        after_turn=("<|endoftext|>",),
        stops=("<|endoftext|>",),
        marker="<|prompter|>",
    ),
    "gpt2": Template(),
    "LM": Template(bos=True),
}


def conversation(name: str, vocabulary: Vocabulary) -> dict[str, Any]:
    """`conv_template` in mlc-chat-config.json."""
    template = TEMPLATES[name]
    roles = {"user": template.user, "assistant": template.assistant}
    if template.tool is not None:
        roles["tool"] = template.tool
    bare = {
        "name": name,
        "system_template": template.system,
        "system_message": "" if template.system == SYSTEM else _DEFAULT_SYSTEM,
        "system_prefix_token_ids": [0] if template.bos else None,
        "add_role_after_system_message": template.role_after_system,
        "roles": roles,
        "role_templates": {role: f"{{{role}_message}}" for role in ("user", "assistant", "tool")},
        "messages": [],
        "seps": list(template.after_turn),
        "role_content_sep": template.after_role,
        "role_empty_sep": template.after_role,
        "stop_str": list(template.stops),
        "function_string": "",
        "use_function_calling": False,
    }
    return with_own_ids(bare, vocabulary)


def with_own_ids(template: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """Replace a template's fixed ids, which are right for one model only."""
    added = {token["content"] for token in vocabulary.tokenizer["added_tokens"]}
    ends = [*template.get("stop_str", []), *({template["seps"][-1].strip()} & added)]
    stops = {vocabulary.ids[end] for end in ends if end in vocabulary.ids}
    prefix = template.get("system_prefix_token_ids")
    if prefix and len(prefix) == 1:
        prefix = None if vocabulary.bos is None else [vocabulary.bos]
    ids = {"system_prefix_token_ids": prefix, "stop_token_ids": sorted(stops | set(vocabulary.eos))}
    return template | ids


def disagreement(name: str, vocabulary: Vocabulary, model_type: str) -> str | None:
    """A warning, if the model's own chat template is of another kind. It is read, never run."""
    own = vocabulary.settings.chat_template
    fitting = [
        key for key, template in TEMPLATES.items() if template.marker and template.marker in own
    ]
    if name not in TEMPLATES or name in fitting or not fitting:
        return None
    better = model_type if model_type in fitting else fitting[0]
    return (
        f"The model's own chat template looks like {better}, not {name}. Set conv_template to "
        f"{better}."
    )
