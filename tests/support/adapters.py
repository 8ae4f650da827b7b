"""LoRA adapters, made and merged by PEFT itself."""

import warnings

import peft
import torch

from modelkiln.weights.lora import lora_modules
from support.reference import source_model


def train_lora(base, folder, *, rows=None, spread=0.1, seed=0, **options):
    """Save an adapter with random weights, and return the model that it is part of."""
    torch.manual_seed(seed)
    model = source_model(base)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(**usual | options))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += spread * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=bool(rows))
    return model.eval()


def every_linear_layer(transformer):
    """`target_modules` for all of a decoder's linear layers, its output layer too."""
    names = [module.name.removesuffix(".weight") for module in lora_modules(transformer)]
    return rf"(?!.*vision_tower)(.*\.)?({'|'.join(names)}|embed_out)"
