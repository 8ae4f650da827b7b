"""Accounts for the tensors of a checkpoint that its family has no place for."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from modelkiln._util import text
from modelkiln._util.tensors import Tensor, blocks, same_values
from modelkiln.errors import InputError
from modelkiln.source.tensor_names import HEAD, bare

_HARMLESS = re.compile(
    r"""(.*\.)?(rotary_emb\.(original_)?inv_freq|rotary_emb\.(cos|sin)_cached|position_ids
    |token_type_ids    |(attn|attention)\.(masked_)?bias|causal_mask|_extra_state)
    |(v_head|value_head|multiple_choice_head)\..*""",
    re.VERBOSE,
)
"""Buffers that follow from the config, and heads that only training reads."""
_PACKED = "Use the model that it was made from, in floats."
_TELLTALES = {
    r"\.(lora_|base_layer\.)": "holds a LoRA adapter that was never merged ({}). Save it after "
    'merge_and_unload(), or save the adapter alone and name it as "adapter".',
    r"\.(absmax|quant_map|quant_state\..*|SCB)$": "is packed by bitsandbytes ({}). " + _PACKED,
    r"\.attention\.wq\.": "has the tensor names of Mistral's or Meta's own format ({}). Convert it "
    "to Hugging Face's with transformers' script for the family.",
    r"\.biases$": "is packed by MLX ({}). " + _PACKED,
    r"\.(qweight|qzeros|g_idx)$": "is packed by GPTQ or AWQ ({}), and config.json does not "
    "describe that. Put its quantization_config back. Or: " + _PACKED,
    r"\.(weight_packed|weight_scale\w*)$": "is packed as FP8 or by compressed-tensors ({}), and "
    "config.json does not describe that. Put its quantization_config back. Or: " + _PACKED,
}


def refuse_other_formats(names: Collection[str]) -> None:
    """Refuse a checkpoint whose names show another format, before its shapes hide the cause."""
    for pattern, cause in _TELLTALES.items():
        if found := next((name for name in names if re.search(pattern, name)), None):
            raise InputError(f"The checkpoint {cause.format(found)}")


def account(spare: Mapping[str, Tensor], tied: Tensor | None, *, values: bool) -> bool:
    """Refuse any spare tensor that would change the model. Returns whether all are settled.

    `tied` is the embedding, if it is the output layer too. Without `values` only names are read.
    """
    unused, settled = [], True
    for name, tensor in spare.items():
        if _HARMLESS.fullmatch(bare(name)):
            continue
        is_head = tied is not None and bare(name) == HEAD
        if not is_head and not name.endswith(".bias"):
            unused.append(name)
        elif not values:
            settled = False
        elif tied and is_head and not same_values(tensor, tied):
            raise InputError(
                f"The checkpoint's {name} differs from its embedding, though config.json has "
                "tie_word_embeddings. If the model was trained with its own output layer, set "
                "tie_word_embeddings to false. If not, save it without that tensor."
            )
        elif not is_head and any(map(np.any, blocks(tensor))):  # GPTQ's tools write zeros
            unused.append(name)
    if unused:
        raise InputError(
            f"The checkpoint has tensors that config.json gives no place to: {text.some(unused)}. "
            "Without them it would be another model. Check model_type and num_hidden_layers, or "
            "if they are leftovers, save it without them."
        )
    return settled
