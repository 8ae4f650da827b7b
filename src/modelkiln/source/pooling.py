"""Reads how sentence-transformers runs a model, and refuses what modelkiln would not apply."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from modelkiln._util.text import some
from modelkiln.errors import InputError
from modelkiln.runtime.pooling.settings import Mode, Pooling
from modelkiln.source.base import POOLING_FILE, SENTENCE_FILES, Source
from modelkiln.source.vocabulary import Vocabulary

_OLD_MODES: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""The switches that came before `pooling_mode`, in the order in which their results are joined."""
_APPLIED = {
    "embedding": (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]),
    "rerank": (["Transformer"],),
}
_READ = {
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "module_output_name",
    "unpad_inputs",
}
_, _MODULE_FILE, _MODEL_FILE = SENTENCE_FILES


def _unapplied(source: Source, what: str) -> InputError:
    return InputError(
        f"{source.label} has {what}, which modelkiln does not apply, so its results would be "
        "another model's. Choose a model without."
    )


def _require_modules(source: Source, task: str) -> None:
    kinds, module = [kind for kind, _ in source.modules], source.read_json(_MODULE_FILE)
    if kinds and kinds not in _APPLIED[task]:
        odd = [kind for kind in kinds if kind not in _APPLIED[task][-1]] or kinds
        raise _unapplied(source, f"the sentence-transformers module {some(odd)}")
    if kinds[1:] and f"{source.modules[1][1]}/config.json" not in source.files & {POOLING_FILE}:
        raise InputError(f"{source.label} lacks {POOLING_FILE}. Copy the model with its folders.")
    inputs = {"modality_config"} if [*module.get("modality_config", ())] == ["text"] else set()
    if others := sorted(
        key for key, value in module.items() if value and key not in _READ | inputs
    ):
        raise _unapplied(source, f"{some(others)} in {_MODULE_FILE}")


def _modes(given: Mapping[str, Any]) -> object:
    if mode := given.get("pooling_mode"):
        return [mode] if isinstance(mode, str) else mode
    return [new for old, new in _OLD_MODES.items() if given.get(f"pooling_mode_{old}")] or ["mean"]


def _has_sigmoid(source: Source) -> bool:
    config = source.config
    named = (
        source.read_json(_MODEL_FILE).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if (name := str(named or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise _unapplied(source, f"the activation {name[:100]} on its scores")
    return name == "Sigmoid"


def read_pooling(source: Source, task: str, *, matryoshka: bool = False) -> Pooling:
    """A model's pooling. With no files, it is the mean, as in sentence-transformers."""
    _require_modules(source, task)
    model, config = source.read_json(_MODEL_FILE), source.config
    own = source.read_json(POOLING_FILE) if source.modules[1:] else {}
    fields = {
        "modes": ["cls"] if task == "rerank" else _modes(own),
        "normalize": len(source.modules) > 2,
        "sigmoid": task == "rerank" and _has_sigmoid(source),
        "lowercase": source.read_json(_MODULE_FILE).get("do_lower_case"),
        "truncates_left": source.read_json("tokenizer_config.json").get("truncation_side")
        == "left",
        "prompts": {name: text or "" for name, text in dict(model.get("prompts") or {}).items()},
        "default_prompt_name": model.get("default_prompt_name"),
        "include_prompt": own.get("include_prompt"),
        "similarity": {"dot_product": "dot"}.get(
            kind := model.get("similarity_fn_name", ""), kind or None
        ),
        "truncate_dim": model.get("truncate_dim"),
        "matryoshka": matryoshka
        or config.get("matryoshka_dimensions")
        or config.get("is_matryoshka"),
    }
    try:
        return TypeAdapter(Pooling).validate_python(
            {k: v for k, v in fields.items() if v is not None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The sentence-transformers files of {source.label} are unusable. {first['loc'][0]}: "
            f"{first['msg']}. Check them."
        ) from None


def longest_input(source: Source, positions: int) -> int:
    """The tokens at which sentence-transformers cuts an input, within a model's `positions`."""
    own = source.read_json(_MODULE_FILE).get("max_seq_length")
    found = own or source.read_json("tokenizer_config.json").get("model_max_length") or positions
    if not isinstance(found, int | float) or found < 4:
        raise InputError(f"{source.label} has a longest input of {str(found)[:40]}. Correct it.")
    return int(min(found, positions))


def require_plain_prompts(source: Source, pooling: Pooling, vocabulary: Vocabulary) -> None:
    """Refuse prompts with special tokens: a prompt is joined to a user's text, which stays text."""
    special = (
        token["content"] for token in vocabulary.tokenizer["added_tokens"] if token["special"]
    )
    if found := [own for own in special if any(own in text for text in pooling.prompts.values())]:
        raise _unapplied(source, f"the special token {some(found)} in a prompt")
