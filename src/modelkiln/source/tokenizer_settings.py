"""What tokenizer_config.json and its older companions say, as transformers 5 reads them."""

import json
from dataclasses import dataclass
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.source import tekken
from modelkiln.source.base import PROCESSOR_TEMPLATE, Source

Token = dict[str, Any]
"""An entry of `added_tokens` in tokenizer.json. It has no `id` where no file gives one."""

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Gemma": {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoX": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    **{kind: {"eos": _END, "unk": _END, "pad": _END} for kind in ("Qwen2", "Qwen3_5")},
}
_KIND_OF_MODEL = {
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma"),
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2"),
    "qwen3_5_text": "Qwen3_5",
    "gpt2": "GPT2",
    "bert": "Bert",
    "gpt_neox": "GPTNeoX",
}
_OVERRULED = {"qwen2": "Qwen2", "qwen3_5": "Qwen3_5"} | dict.fromkeys(
    ("phi3", "mistral", "mistral3", "ministral3"), ""
)
"""For these, transformers disregards the class that the files name."""
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def token_id(value: object) -> int:
    if type(value) is not int:
        raise ValueError(f"the token id {value!r} is not a whole number")
    return value


def added_token(given: str | dict[str, Any], **replaced: object) -> Token:
    fields = ({"content": given} if isinstance(given, str) else given) | replaced
    special = bool(fields.get("special"))
    flags = {flag: bool(fields.get(flag, flag == "normalized" and not special)) for flag in _FLAGS}
    number = {"id": token_id(fields["id"])} if "id" in fields else {}
    return number | {"content": str(fields["content"])} | flags


@dataclass(frozen=True)
class TokenizerSettings:
    kind: str
    """transformers' class, less "Tokenizer". One with no default tokens follows the files alone."""
    given: dict[str, Any]
    named: dict[str, str]
    """The special tokens by their role, such as `bos`."""
    numbered: list[Token]
    special: list[Token]
    """The tokens that the files call special, without giving their ids."""
    chat_template: str

    @property
    def template_tokens(self) -> dict[str, str]:
        """The special tokens that a chat template can read, those that one model names included."""
        extra = self.given.get("extra_special_tokens")
        given = {key: value for key, value in self.given.items() if key.endswith("_token")}
        own = {
            key: added_token(token)["content"]
            for key, token in (given | (extra if isinstance(extra, dict) else {})).items()
            if token
            and (isinstance(token, str) or (isinstance(token, dict) and "content" in token))
        }
        return own | {f"{role}_token": token for role, token in self.named.items()}


def read_settings(source: Source) -> TokenizerSettings:
    given = source.read_json("tokenizer_config.json")
    if source.uses_tekken:
        given = tekken.SETTINGS | given
    older = source.read_json("special_tokens_map.json")
    model_type = str(source.config.get("model_type"))
    declared = given.get("tokenizer_class") or source.config.get("tokenizer_class") or ""
    kind = declared.removesuffix("Fast").removesuffix("Tokenizer") or _KIND_OF_MODEL.get(model_type)
    kind = _OVERRULED.get(model_type, kind or "")

    listed = given.get("added_tokens_decoder")
    merged = given | older if listed is None else older | given
    roles = {r: added_token(t, special=True) for r in _ROLES if (t := merged.get(f"{r}_token"))}
    more = merged.get("extra_special_tokens") or merged.get("additional_special_tokens") or []
    more = more.values() if isinstance(more, dict) else more
    extra = [added_token(token, special=True) for token in more]
    special = [token for token in (*roles.values(), *extra) if token["content"]]
    usual = _DEFAULT_TOKENS.get(kind, {})
    defaults = {role: token for role, token in usual.items() if f"{role}_token" not in merged}
    named = defaults | {role: t["content"] for role, t in roles.items() if t["content"]}

    numbered = [added_token(entry, id=int(number)) for number, entry in (listed or {}).items()]
    if source.read_json("added_tokens.json"):
        known = {*named.values(), *(t["content"] for t in special)}
        pairs = json.loads(source.read_text("added_tokens.json"), object_pairs_hook=list)
        numbered += [added_token(content, id=n, special=content in known) for content, n in pairs]
    return TokenizerSettings(kind, given, named, numbered, special, _chat_template(source, given))


def _chat_template(source: Source, given: dict[str, Any]) -> str:
    if "chat_template.jinja" in source.files:
        if not (template := source.read_text("chat_template.jinja")).strip():
            raise InputError(
                f"chat_template.jinja of {source.label} is empty. Save it again, or remove it."
            )
        return template
    name = "tokenizer_config.json" if given.get("chat_template") else PROCESSOR_TEMPLATE
    found = given.get("chat_template") or source.read_json(name).get("chat_template") or ""
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    if isinstance(found, dict) and "default" not in found:
        raise InputError(
            f"{name} of {source.label} has the chat templates {text.some(sorted(found))}, and none "
            'named "default". Name one so, or save it as chat_template.jinja.'
        )
    return str(found["default"] if isinstance(found, dict) else found)
