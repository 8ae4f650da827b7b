"""Embedders and rerankers: real ones, and the kit's with the files of a whole source."""

import json
import shutil

from tokenizers import Tokenizer, processors

from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import MODELS, write_source
from modelkiln.manifest.names import POOLED
from modelkiln.source import open_source
from support import task
from support.libraries import in_this_process
from support.models import edit_json, write_tokenizer
from support.serving import pulled, pulled_once

MINILM = "HF://sentence-transformers/all-MiniLM-L6-v2"
MARCO = "HF://cross-encoder/ms-marco-MiniLM-L6-v2"


def pooled_task(model, model_id="embed", **more):
    return task(model, model_id, **{"conv_template": None, "quantization": "q0f16"} | more)


def write_modules(folder, *kinds, **pooling):
    listed = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(["Transformer", *kinds])
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    own = {"word_embedding_dimension": width} | (pooling or {"pooling_mode_mean_tokens": True})
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(own))


def write_small(folder, name):
    """One of the kit's models, with files from which a build makes the kit's own library."""
    config = {key: value for key, value in MODELS[name][0].items() if key != POOLED}
    write_source(folder, config)
    write_tokenizer(folder, ("<pad>", "<s>", "</s>"), ACTIVE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1), False, False)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "model_max_length": 256,
    }
    edit_json(folder / "tokenizer_config.json", **settings)
    if "id2label" not in config:
        write_modules(folder, "Pooling")
    return folder


def copy_of(model, folder):
    """A real model's files, of which the small ones may be changed."""
    source = open_source(model)
    fetched = source.fetch([*source.small_files, *source.weight_files])
    for name in source.small_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(fetched / name, folder / name)
    (folder / "model.safetensors").symlink_to((fetched / "model.safetensors").resolve())
    return folder


def pulled_real(folder, model, model_id):
    """A real model in q0f16, which a test run delivers only once."""

    def make(kept):
        with in_this_process():
            pulled(
                kept,
                model,
                model_id=model_id,
                conv_template=None,
                quantization="q0f16",
                destination=model_id,
            )

    return pulled_once(folder / model_id, model_id, make)
