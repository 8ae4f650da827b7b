"""The newest families as transformers saves them: under its names, and with their towers."""

import json

import torch
import transformers

from modelkiln.kit.models import tensors_for
from modelkiln.source.tensor_names import bare
from support.models import NEWEST, write_tokenizer

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
WRAPPERS = {
    "qwen3_5_text": (
        "qwen3_5",
        {
            "depth": 1,
            "hidden_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
            "intermediate_size": 32,
            "num_position_embeddings": 4,
        },
    ),
    "gemma4_text": ("gemma4", _VISION | {"num_hidden_layers": 1, "position_embedding_size": 4}),
    "ministral3": ("mistral3", _VISION | {"model_type": "pixtral", "num_hidden_layers": 1}),
}


def saved_by_transformers(folder, family):
    """The text model has our random weights, and any tower transformers' own."""
    config, kind = NEWEST[family], transformers.AutoModelForCausalLM
    if family in WRAPPERS:
        model_type, vision = WRAPPERS[family]
        tied = {"tie_word_embeddings": family == "gemma4_text"}
        config = {"model_type": model_type, "text_config": config, "vision_config": vision, **tied}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))))
    ours = {bare(name): values for name, values in tensors_for(NEWEST[family]).items()}
    for name, tensor in model.state_dict().items():
        if bare(name) in ours:
            tensor.copy_(torch.from_numpy(ours[bare(name)].astype("float32")))
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder, size=500)
    return folder
