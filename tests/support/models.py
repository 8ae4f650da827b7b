"""Small checkpoints. The conformance cases' weights follow from their names."""

import functools
import io
import json
from dataclasses import replace

import sentencepiece
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelkiln.kit.models import MODELS, noise, tensors_for
from modelkiln.manifest import BuildSpec
from modelkiln.quantization.plain import convert
from modelkiln.reference import texts
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.source.prompts import choose_prompt
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.weights.design import own_design
from support import DATA, open_store

CASES = sorted(path.stem for path in DATA.glob("conformance/[a-z]*.json"))
SMOLLM = "HF://HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "block_auto_adjust_ff_dim": False}
NEWEST = {
    "qwen3_5_text": MODELS["qwen3_5_text-q0f16"][0]
    | {"intermediate_size": 128, "linear_key_head_dim": 32, "linear_value_head_dim": 64},
    "lfm2": MODELS["lfm2-q0f16"][0] | _SIZES | {"num_attention_heads": 1},
    "lfm3": MODELS["lfm3-q0f16"][0] | {"intermediate_size": 128, "head_dim": 64},
    "ministral3": MODELS["ministral3-q0f16"][0] | {"intermediate_size": 128},
    "gemma4_text": MODELS["gemma4_text-q0f16"][0]
    | {"intermediate_size": 128, "head_dim": 64, "hidden_size_per_layer_input": 64},
}
"""The families without a conformance case: the kit's models, in sizes that every format takes."""


def case(name):
    return json.loads((DATA / "conformance" / f"{name}.json").read_text())


MLC_CASES = [name for name in CASES if "weights" in case(name)]
"""Those whose family mlc-llm has."""


def case_tensors(name):
    return {key: noise(key, *how) for key, how in case(name)["tensors"].items()}


def write_tokenizer(folder, special=("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"), size=0):
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"word{n}" for n in range(size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))


def write_model(folder, name="llama3", *, tokenizer=True, **changes):
    """A conformance case or, given changes to its config, a model like it."""
    folder.mkdir(parents=True, exist_ok=True)
    config = (NEWEST.get(name) or case(name)["config"]) | changes
    (folder / "config.json").write_text(json.dumps(config))
    tensors = tensors_for(config) if changes or name in NEWEST else case_tensors(name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if tokenizer:
        write_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, change):
    tensors = {
        name: values.copy() for name, values in load_file(folder / "model.safetensors").items()
    }
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def converted(model, quantization, output, active=None, bits=None, **overrides):
    """Convert a model into `output`, and return its design."""
    source = open_source(str(model))
    design = own_design(source.config, quantization, overrides, active)
    output.mkdir(parents=True, exist_ok=True)
    convert(design.transformer, source.tensors(), quantization, output, load_settings(), bits=bits)
    return replace(design, bits=bits)


def shard_bytes(folder):
    return [path.read_bytes() for path in sorted(folder.glob("params_shard_*.bin"))]


def prompt_for(model, **task):
    """The prompt that a task would get, and the model's vocabulary."""
    vocabulary = read_vocabulary(open_source(str(model)), 10**6)
    spec = BuildSpec(name="a", model_id="a", model=str(model), quantization="q0f16", **task)
    return choose_prompt(spec, vocabulary), vocabulary


@functools.cache
def pieces(**options):
    """A tokenizer.model of 900 pieces."""
    model = io.BytesIO()
    usual = {"model_type": "bpe", "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts.calibration(None).content.splitlines()),
        model_writer=model,
        vocab_size=900,
        byte_fallback=True,
        minloglevel=2,
        **usual | {"remove_extra_whitespaces": False} | options,
    )
    return model.getvalue()


def upload(folder, address):
    store = open_store(address)
    for path in folder.iterdir():
        store.upload(path, path.name)
    return address
