"""Whole models in transformers, in float32: what libraries and quality figures are held to."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from modelkiln.checks import answers
from modelkiln.reference.evaluation import Evaluation
from modelkiln.reference.layerwise import Loaded, Network, start_torch, stored_reader
from modelkiln.reference.pretrained import lay_out
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.source.tensor_names import bare
from modelkiln.weights.packing import read_rows

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
SEQUENCES = np.random.default_rng(0).integers(0, 512, (3, 40)).tolist()


def source_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def dequantized_model(source, output, design):
    """The source model, with the weights that are stored in `output`."""
    model, shards, transformer = source_model(source), read_shards(output), design.transformer
    body = getattr(model.base_model, "language_model", model.base_model)
    for param in transformer.params():
        form = design.format_of(param)
        values = torch.from_numpy(read_rows(shards, param, form, 0, param.shape[0])) - int(
            param.part.plus_one
        )
        if param.part.by_head:
            heads = transformer.layers[param.layer].attention.heads
            values = torch.stack([v.chunk(heads)[h] for h in range(heads) for v in values.chunk(3)])
            values = values.reshape(param.shape)
        for name, piece in zip(
            param.loaded, values.split(list(param.loaded.values())), strict=True
        ):
            if param.role == "head":
                model.get_output_embeddings().weight = torch.nn.Parameter(piece)
            else:
                target = body.get_parameter_or_buffer(bare(name))
                turned = piece.t().contiguous() if param.part.transposed else piece
                target.data = turned.view_as(target)
    return model


def short_answers():
    """Builds ask one question for two tokens, since each token takes the source a whole pass."""
    return patch.object(answers, "_ordinary", lambda _: [(answers.QUESTIONS[0], 2)])


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def stored(source, design, folder):
    config = open_source(str(source)).config
    network = Network(config, design.transformer, start_torch(load_settings().thread_count))
    return Loaded(network, stored_reader(read_shards(folder), design.quantization))


def measure(source, design, folder, sequences=SEQUENCES, *, nearest=False):
    """As a build does, but on these tokens."""
    opened = open_source(str(source))
    with tempfile.TemporaryDirectory() as scratch:
        saved = lay_out(opened, Path(scratch), weights=True)
        reading = None if saved.dtype and nearest else opened.tensors()
        evaluation = Evaluation(saved, design, folder, "", load_settings(), None, [], [], reading)
        ours = stored(source, design, folder)
        return evaluation.figures(ours, evaluation.source(ours.network), sequences)
