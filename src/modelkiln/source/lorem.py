"""`_lorem`: a tiny Llama that needs no download, and answers everything with lorem ipsum."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelkiln._util import text
from modelkiln._util.machine import folder_for
from modelkiln._util.tensors import Array
from modelkiln.manifest import names
from modelkiln.source.base import FolderSource

WORDS = (
    "Lorem ipsum dolor sit amet consectetur adipiscing elit sed do eiusmod tempor incididunt ut "
    "labore et dolore magna aliqua"
).split()
_VERSION = "lorem-1"
_SPECIAL = ["<unk>", "<s>", "</s>"]
_WIDTH, _VOCAB = 64, 320


class LoremSource(FolderSource):
    def __init__(self) -> None:
        folder = folder_for(self)
        _write(folder)
        super().__init__(folder)
        self.label, self.card, self.commit = names.LOREM, {"license": "apache-2.0"}, _VERSION


def _write(folder: Path) -> None:
    words = [f"\u0120{word}" for word in WORDS]
    tokens = [*_SPECIAL, *words, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": _VOCAB,
        "max_position_embeddings": 2048,
        "bos_token_id": ids["<s>"],
        "eos_token_id": ids["</s>"],
    }
    text.write_json(folder / "config.json", config)
    chain = [ids[token] for token in (*words, "</s>")]
    (folder / "model.safetensors").write_bytes(save(_weights(chain)))


def _weights(chain: list[int]) -> dict[str, Array]:
    """Weights that give `chain`: each word is a direction, which the head maps to the next."""
    embedding, head = np.zeros((2, _VOCAB, _WIDTH), np.float16)
    embedding[:, 0] = 1
    embedding[chain[:-1]] = np.eye(_WIDTH)[1 : len(chain)]
    head[chain] = 2 * np.eye(_WIDTH)[: len(chain)]
    random, layer = np.random.RandomState(0), "model.layers.0"
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"]
    matrices += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    weights |= {f"{name}.weight": np.ones(_WIDTH, np.float16) for name in norms}
    for name in matrices:
        noise = random.normal(0, 0.01, (_WIDTH, _WIDTH))
        weights[f"{layer}.{name}.weight"] = noise.astype(np.float16)
    return weights
