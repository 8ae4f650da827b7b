"""Has the source answer cases, with the prompts, sampling and grammars that a version has."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln._util.machine import scratch_folder
from modelkiln._util.tensors import Array, Tensor
from modelkiln._util.text import digest
from modelkiln.cases.case_set import CaseSet
from modelkiln.cases.grading import Answer
from modelkiln.cases.known import open_answers
from modelkiln.cases.schema import Case
from modelkiln.reference.evaluation import load_source
from modelkiln.reference.pooled import Retriever, Search
from modelkiln.reference.pretrained import Pretrained, lay_out
from modelkiln.reference.process import with_torch
from modelkiln.runtime.answering import Exchange
from modelkiln.runtime.case_prompt import case_prompt
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.image_processor import pixel_values
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.serve.protocol import ServedModel
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.weights.design import Design

if TYPE_CHECKING:
    from modelkiln.reference.vision import SeeingSource


def source_key(case: Case, dialogue: Dialogue | InputFormat, commit: str) -> str:
    """A digest of all that decides the answer of the source at `commit`."""
    if isinstance(dialogue, InputFormat):
        return digest([commit, case.request_key])
    decoding = dialogue.sampling.given(), dialogue.stop_ids, dialogue.template["stop_str"]
    prompt = case_prompt(case, dialogue, dialogue.context)
    return digest([commit, case.request_key, prompt, decoding])


def answer_with_source(
    source: Source,
    design: Design,
    folder: Path,
    cases: CaseSet,
    longest: int,
    known: Path,
    settings: Settings,
) -> None:
    """Add to the shelf at `known` the answers that it lacks. `folder` has the version's config."""
    with scratch_folder(settings.scratch) as scratch, source.steady():
        saved = lay_out(source, scratch, weights=True)
        reading = None if saved.dtype else source.tensors()
        call = _Call(saved, reading, source.commit, design, folder, cases, longest, known, settings)
        with_torch(call.rank if design.pooling else call.answer, "Running the cases on the source")


def _next_token(batch: list[Exchange], model: ServedModel, row: int, logits: Array) -> int | None:
    exchange = batch[row]
    exchange.add(exchange.request.advance(logits, model.dialogue.stop_ids, model.max_model_len))
    return None if exchange.answer else exchange.request.generated[-1]


@dataclass(frozen=True)
class _Call:
    saved: Pretrained
    reading: dict[str, Tensor] | None
    commit: str
    design: Design
    folder: Path
    cases: CaseSet
    longest: int
    known: Path
    settings: Settings

    def rank(self) -> None:
        form = InputFormat.of_folder(self.folder)
        source = Retriever(self.saved, form.task, self.settings.thread_count, form.context)
        with open_answers(self.known) as known:
            for case in self.cases:
                if (key := source_key(case, form, self.commit)) not in known:
                    best = source.best(Search(case.prompt or "", case.documents or []))
                    known[key] = Answer(content=best)

    def _answer_with_images(self, exchange: Exchange, model: ServedModel) -> None:
        tiles = pixel_values(exchange.request.tiles)
        choose = partial(_next_token, [exchange], model, 0)
        self._seeing.decode(exchange.request.prompt, tiles, choose)

    @cached_property
    def _seeing(self) -> "SeeingSource":
        from modelkiln.reference import layerwise, vision

        device = layerwise.start_torch(self.settings.thread_count)
        return vision.SeeingSource(self.saved, self.design, device)

    def answer(self) -> None:
        from modelkiln.reference import greedy, layerwise

        design, dialogue = self.design, Dialogue(self.folder, filter(None, [self.cases.adapter]))
        device = layerwise.start_torch(self.settings.thread_count)
        source = load_source(self.saved, design, self.reading, self.settings, device)
        assert source, "it has either transformers' reading or ours"
        model = ServedModel("", "", dialogue, dialogue.context, design.active_vocab_size)
        with open_answers(self.known) as known:
            keyed = ((source_key(case, dialogue, self.commit), case) for case in self.cases)
            missing = ((k, Exchange.begin(case, model)) for k, case in keyed if k not in known)
            while batch := dict(islice(missing, greedy.batch_size(design, self.longest))):
                for exchange in batch.values():
                    if not exchange.answer and exchange.request.tiles:
                        self._answer_with_images(exchange, model)
                if going := [exchange for exchange in batch.values() if not exchange.answer]:
                    prompts = [exchange.request.prompt for exchange in going]
                    choose = partial(_next_token, going, model)
                    greedy.decode(source, design, prompts, choose, device)
                known.update({key: each.answer for key, each in batch.items() if each.answer})
