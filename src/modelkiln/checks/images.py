"""Holds a folder's image processor and its libraries' towers to transformers, on a photograph."""

from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modelkiln._util.isolate import isolated
from modelkiln._util.machine import scratch_folder
from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.reference.pretrained import Pretrained, lay_out
from modelkiln.reference.process import with_torch
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.image_processor import pixel_values
from modelkiln.runtime.chat.messages import Message
from modelkiln.runtime.chat.picture import data_url, with_placeholders
from modelkiln.runtime.engine.model import require_finite
from modelkiln.runtime.engine.request import require_room
from modelkiln.runtime.folder import open_model
from modelkiln.runtime.image_probe import (
    IMAGE_PROBE_FILE,
    logits_after_tile,
    prefill_with_tiles,
    require_image_logits,
)
from modelkiln.runtime.probe import MAX_LOGIT_ERROR, Probe, divergence, relative_error
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import Design

_QUESTION, _ANSWER_TOKENS = "Describe this picture.", 32
_PIXEL_ERROR = 0.01


def photograph() -> Path:
    """scikit-learn's picture of the Summer Palace, by danielbuechele, under CC BY 2.0."""
    return Path(
        str(metadata.distribution("scikit-learn").locate_file("sklearn/datasets/images/china.jpg"))
    )


class Seen(NamedTuple):
    """What the source makes of the photograph."""

    messages: list[Message]
    embeddings: Array
    """Those of the first tile, as the stored decoder should be given them."""
    logits: list[Array]
    """Those of each token of its greedy answer."""


def judge(
    source: Source, design: Design, basis: ChangeOfBasis, folder: Path, settings: Settings
) -> Seen:
    with scratch_folder(settings.scratch) as scratch:
        saved = lay_out(source, scratch, weights=True)
        seen = with_torch(
            partial(_ask_source, saved, design, folder, settings), "Running the source"
        )
    changed = basis.embeddings(seen.embeddings, tied="head" not in design.transformer.parts)
    return seen._replace(embeddings=changed / design.transformer.embedding_scale)


def _question(detail: str) -> list[Message]:
    image = {"type": "image_url", "image_url": {"url": data_url(photograph()), "detail": detail}}
    return [{"role": "user", "content": [image, {"type": "text", "text": _QUESTION}]}]


def _ask_source(saved: Pretrained, design: Design, folder: Path, settings: Settings) -> Seen:
    from PIL import Image

    from modelkiln.reference import agreement, layerwise, vision

    dialogue, device = Dialogue(folder), layerwise.start_torch(settings.thread_count)
    splits = len(dialogue.chat_prompt(_question("auto"))) + _ANSWER_TOKENS <= dialogue.context
    messages, template = _question("auto" if splits else "low"), dialogue.chat_template
    prompt, tiles = dialogue.prompt_with_tiles(messages)
    require_room(prompt, dialogue.context)
    assert template
    bare = template.with_system_message(list(map(with_placeholders, messages)))
    with Image.open(photograph()) as image:
        tokens, pixels = vision.processed(saved, bare, image, template.switches, may_split=splits)
    if tokens != prompt:
        raise agreement.disagreement("its prompt with an image has other tokens")
    if not relative_error(pixel_values(tiles), pixels) <= _PIXEL_ERROR:
        raise agreement.disagreement("its tiles of an image have other pixels")
    source, logits = vision.SeeingSource(saved, design, device), list[Array]()

    def choose(row: Array) -> int | None:
        logits.append(row)
        is_full = len(logits) == min(_ANSWER_TOKENS, dialogue.context - len(prompt))
        return None if is_full or row.argmax() in dialogue.stop_ids else int(row.argmax())

    source.decode(tokens, pixels, choose)
    return Seen(messages, source.embeddings[0].cpu().numpy(), logits)


def run(folder: Path, target: Target, seen: Seen | None, settings: Settings) -> float | None:
    """Run a library's tower, and hold it to the folder's probe. The first one records that.

    Returns the mean KL from the source in its answer, if that was `seen`.
    """
    call = partial(_run, folder, target, seen, settings.thread_count)
    return isolated(call, f"Running {target}", settings.check_timeout)


def _run(folder: Path, target: Target, seen: Seen | None, threads: int) -> float | None:
    dialogue = Dialogue(folder)
    prompt, tiles = dialogue.prompt_with_tiles(seen.messages) if seen else ([], [])
    model = open_model(folder, target, threads=threads, capacity=len(prompt) + 512)
    processor = dialogue.image_processor
    assert processor
    if (folder / IMAGE_PROBE_FILE).exists():
        require_image_logits(model, processor, folder, target)
    else:
        tokens = dialogue.bare_prompt(_QUESTION)[:3]
        require_finite(logits := logits_after_tile(model, processor, tokens))
        Probe(tokens, logits).save(folder, IMAGE_PROBE_FILE)
    if not seen:
        return None
    error = relative_error(model.tile_embeddings(tiles[0].pixels()), seen.embeddings)
    if not error <= MAX_LOGIT_ERROR:
        raise CheckError(
            f"The {target} library's image tower is {error:.1%} off the source's, and "
            f"{MAX_LOGIT_ERROR:.0%} is allowed. Try q4f32_1, in case it outgrows float16, or else "
            "report it."
        )
    ours = [prefill_with_tiles(model, prompt, tiles)]
    ours += [model.decode(int(row.argmax())) for row in seen.logits[:-1]]
    pairs = zip(ours, seen.logits, strict=True)
    return float(np.mean([divergence(got[: len(wanted)], wanted) for got, wanted in pairs]))
