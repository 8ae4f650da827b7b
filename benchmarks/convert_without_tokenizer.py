"""Runs llama.cpp's converter, whose folder is the first argument, on a model with no tokenizer."""

import runpy
import sys

home = sys.argv.pop(1)
sys.path[:0] = [home, f"{home}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

prepare_metadata = TextModel.prepare_metadata


def without_tokenizer(model: TextModel, vocab_only: bool) -> None:
    def set_vocab() -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

    model.set_vocab = set_vocab
    prepare_metadata(model, vocab_only)


TextModel.prepare_metadata = without_tokenizer
runpy.run_path(f"{home}/convert_hf_to_gguf.py", run_name="__main__")
