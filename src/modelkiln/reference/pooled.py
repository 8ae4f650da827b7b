"""What a build asks of sentence-transformers, which each call imports as it runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.reference.pretrained import Pretrained
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.shards import read_shards
from modelkiln.source.tensor_names import bare
from modelkiln.weights.design import Design


class Search(NamedTuple):
    query: str
    documents: list[str]


class Judged(NamedTuple):
    """For each search, the vectors of its query and its documents, or the documents' scores."""

    source: list[Array]
    stored: list[Array]
    """The same, with the folder's weights in the place of the source's."""


class Retriever:
    """A source as sentence-transformers loads it, in float32."""

    def __init__(self, saved: Pretrained, task: str, threads: int, longest: int | None) -> None:
        """`longest` replaces the model's own limit of an input's tokens."""
        import sentence_transformers

        from modelkiln.reference import layerwise, original

        self._embeds, device = task == "embedding", layerwise.start_torch(threads)
        kind = (
            sentence_transformers.SentenceTransformer
            if self._embeds
            else sentence_transformers.CrossEncoder
        )
        options = {"dtype": "float32", "attn_implementation": "eager"}
        with original.explained():
            self.model = kind(
                str(saved.model), device=str(device), model_kwargs=options, local_files_only=True
            )
        layerwise.prepare(self.model, device)
        if longest:
            self.model.max_seq_length = longest

    def results(self, search: Search) -> Array:
        model, options = self.model, {"show_progress_bar": False, "batch_size": 8}
        if not self._embeds:
            pairs = [(search.query, document) for document in search.documents]
            return np.asarray(model.predict(pairs, **options))[:, None]
        # A vector that is cut short is normalized again, as OpenAI's and vLLM's are.
        options["normalize_embeddings"] = type(model[-1]).__name__ == "Normalize"
        query = model.encode_query([search.query], **options)
        return np.concatenate([query, model.encode_document(search.documents, **options)])

    def best(self, search: Search) -> str:
        """The document that is ranked first."""
        rows = self.results(search)
        scores = self.model.similarity(rows[:1], rows[1:])[0] if self._embeds else rows[:, 0]
        return search.documents[int(scores.argmax())]


@dataclass(frozen=True)
class PooledEvaluation:
    """A call that checks a folder's tokens and weights against its source, and runs both."""

    saved: Pretrained
    design: Design
    folder: Path
    searches: list[Search]
    threads: int
    overridden: bool

    def __call__(self) -> Judged:
        longest = self.design.limits.context if self.overridden else None
        retriever = Retriever(self.saved, self.design.transformer.task, self.threads, longest)
        self._require_tokens(retriever.model)
        source = list(map(retriever.results, self.searches))
        self._put_stored_weights(retriever.model[0].auto_model)
        return Judged(source, list(map(retriever.results, self.searches)))

    def _require_tokens(self, model: Any) -> None:
        from modelkiln.reference.agreement import disagreement

        form, search = InputFormat.of_folder(self.folder), self.searches[0]
        if form.context != model.max_seq_length:
            raise disagreement(f"its longest input is {form.context}, not {model.max_seq_length}")
        plain = InputFormat(
            form.tokenizer, replace(form.pooling, prompts={}), form.task, form.context
        )
        for document in search.documents:
            ours = plain.ranking(search.query, [document], form.context)[-1].ids
            given = document if form.task == "embedding" else (search.query, document)
            if ours != model.preprocess([given])["input_ids"][0].tolist():
                raise disagreement(f"its tokenizer gives other tokens for {document[:100]!r}")

    def _put_stored_weights(self, model: Any) -> None:
        """Replace the source's weights by the folder's, which must be those after rounding."""
        import torch

        from modelkiln.reference import agreement, layerwise

        transformer, quantization = self.design.transformer, self.design.quantization
        read = layerwise.stored_reader(read_shards(self.folder), quantization)
        theirs = {bare(name): parameter for name, parameter in model.named_parameters()}
        for param in transformer.params():
            values = torch.from_numpy(read(param, 0, param.shape[0])) - int(param.part.plus_one)
            for name, ours in layerwise.as_sources(transformer, param, values).items():
                original = theirs.pop(bare(name))
                agreement.require_rounded(param, name, ours, original, quantization)
                original.copy_(ours)
        if others := [
            name for name in theirs if name.partition(".")[0] not in transformer.left_out
        ]:
            raise agreement.disagreement(f"it lacks {others[0]}")
