"""One name for a tensor, whichever class or wrapper saved it."""

import re
from collections.abc import Iterable

from modelkiln.errors import InputError

HEAD = "lm_head.weight"
_WRAPPERS = re.compile(
    r"^(module|base_model\.model|pretrained_model)\.|_orig_mod\.|_\w+_wrapped_module\."
)
"""The prefixes that DDP, PEFT, TRL, torch.compile and FSDP put into tensors' names."""
_BODY = re.compile(
    r"^(model\.)?(language|text)_model\.(model\.)?|^(model|transformer|gpt_neox|bert|roberta)\."
)
_OTHER_NAMES = {
    r"^embed_out\.": "lm_head.",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"mm_input_projection_weight$": "mm_input_projection.weight",
    r"\.self_attn\.gate_proj\.": ".self_attn.g_proj.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}


def unwrapped(name: str) -> str:
    count = 1
    while count:
        name, count = _WRAPPERS.subn("", name)
    return name


def bare(name: str) -> str:
    """A tensor's name without the prefixes of wrappers and of the model's class."""
    name = _BODY.sub("", unwrapped(name))
    for other, usual in _OTHER_NAMES.items():
        name = re.sub(other, usual, name)
    return name


def by_bare_name(names: Iterable[str]) -> dict[str, str]:
    """Each tensor's name in the checkpoint, by its bare name."""
    found: dict[str, str] = {}
    for name in names:
        if (other := found.setdefault(bare(name), name)) != name:
            raise InputError(
                f"The checkpoint has both {other} and {name}, which are two sets of weights. "
                "Save it with one."
            )
    return found
