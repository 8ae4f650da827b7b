"""Loads a model folder and a library as MLC's engine does, and steps it."""

import json
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.libtvm import ffi
from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.runtime.engine.draft_model import LONGEST_DRAFT, DraftModel, Wish
from modelkiln.runtime.engine.draws import Draw, Drawn, GpuSampler
from modelkiln.runtime.engine.layer_cache import LayerCache
from modelkiln.runtime.engine.lora import Adapters
from modelkiln.runtime.engine.tower import ImageTower
from modelkiln.runtime.engine.vm import Vm, builtin, shape_of, to_numpy, view
from modelkiln.runtime.engine.weights import load_weights
from modelkiln.targets import DRAFT

FEW_TOKENS = 32
"""On a GPU too, a step of up to this many tokens gives each the bits that it would get alone."""
CPU_CHUNK = 256
"""The most tokens in a CPU's step. More would be no faster, and other requests wait meanwhile."""
_SCRATCH_SEQUENCE = -1


def require_finite(logits: Array) -> None:
    if not np.isfinite(logits).all():
        raise CheckError(
            "The model gave logits that are not finite. Its values outgrow float16, or its "
            "weights are damaged. Try q4f32_1 or q0f32."
        )


class Model:
    """A library with its weights and KV cache. Callers number sequences, which start when fed."""

    def __init__(
        self,
        folder: Path,
        library: Path,
        *,
        threads: int,
        gpu: bool = False,
        capacity: int = 512,
        sequences: int = 1,
        draft: bool = False,
        prefix: str = "",
        adapters: Collection[str] = (),
    ) -> None:
        """Load a model whose KV cache holds `capacity` tokens of all its sequences together.

        With `draft`, the folder's draft model is loaded too, and so are the named `adapters`.
        `prefix` begins the weights' names.
        """
        self.gpu, self.vm = gpu, Vm(library, gpu=gpu, threads=threads)
        self.metadata: dict[str, Any] = json.loads(self.vm["_metadata"]())
        context = self.metadata["context_window_size"]
        self.sequences = sequences
        self.capacity: int = min(capacity, context * sequences)
        self.max_model_len: int = min(capacity, context)
        self.chunk: int = min(self.metadata["prefill_chunk_size"], self.capacity)
        if not gpu:
            self.chunk = min(self.chunk, CPU_CHUNK)
        weights = load_weights(self.vm, self.metadata["params"], folder, prefix)
        self.params = ffi.array(list(weights.values()))
        vision = self.metadata.get("vision")
        self._tower = ImageTower(self.vm, vision, folder) if vision else None
        widest = max(self.chunk, sequences)
        sizes = (sequences, self.capacity + PAGE * sequences, widest, PAGE, 0)
        creator = "create_kv_cache_with_state" if self.has_state else "create_tir_paged_kv_cache"
        self.cache = self.vm[creator](*((n,) for n in sizes))
        self._layer_cache = None
        if self.has_state:
            layout = self.metadata["state"]
            self._layer_cache = LayerCache(self.vm, layout, sequences, self.capacity, widest)
        self._decodes_drafts = prefix == DRAFT
        self._ids, self._rows = (self.vm.empty([widest], "int32") for _ in range(2))
        self._started: set[int] = set()
        self._logits: Any = None
        self._sampler = GpuSampler(self.vm) if self.samples else None
        self._adapters = Adapters(self.vm, self.metadata, folder, adapters) if adapters else None
        self.has_draft = draft
        if draft:
            small = Model(
                folder,
                library.with_name(DRAFT + library.name),
                threads=threads,
                gpu=gpu,
                capacity=self.capacity + LONGEST_DRAFT * sequences,
                sequences=sequences,
                prefix=DRAFT,
            )
            self._draft = DraftModel(small)

    @property
    def vocab_size(self) -> int:
        """How many tokens the tokenizer has. The logits may be padded beyond that."""
        return int(self.metadata["active_vocab_size"])

    @property
    def has_state(self) -> bool:
        """Whether some layers keep only a window or a state, so that a fork needs a checkpoint."""
        return "state" in self.metadata

    @property
    def verifies(self) -> bool:
        """Whether the library can take a `verify` step. Those of earlier releases cannot."""
        return bool(self.metadata.get("verifies_drafts"))

    @property
    def samples(self) -> bool:
        """Whether the library can `sample`, so that logits need not leave its GPU."""
        return bool(self.metadata.get("samples"))

    def forward(
        self,
        function: str,
        tokens: Mapping[int, Sequence[int]],
        scored: Collection[int] = (),
        adapters: Mapping[int, str | None] | None = None,
    ) -> None:
        """Run a step, whose logits stay on the device: a row for each sequence's last token.

        `function` is one of the library's four, or `verify`. That gives a row for every token, with
        the bits of decoding them in turn, and `batch_prefill` does for the `scored` sequences.
        `adapters` names those of the sequences that have one, in each of their steps.
        """
        self._start(tokens)
        lengths, verifying = tuple(map(len, tokens.values())), function == "verify"
        tentative = verifying or (self._decodes_drafts and function.endswith("decode"))
        if verifying:
            function, scored = "batch_prefill", tokens
        names = []
        if adapters and any(adapters.values()):
            names = [adapters.get(sequence) for sequence in tokens for _ in tokens[sequence]]
        if (any(names) or self.has_state) and function != "decode":
            function = "batch_prefill"  # it can take any step, so the others need no twins
        ids = [token for part in tokens.values() for token in part]
        embedded = self.vm["embed"](self.vm.tensor(ids, "int32", self._ids), self.params)
        count, hidden = shape_of(embedded)
        shape = (count, 1, hidden) if function.endswith("decode") else (1, count, hidden)
        arguments, rows = [builtin("reshape")(embedded, shape)], [0]
        if function == "batch_prefill":
            wanted = np.repeat([sequence in scored for sequence in tokens], lengths)
            wanted[np.cumsum(lengths) - 1] = True
            rows = np.flatnonzero(wanted).tolist()
            arguments.append(self.vm.tensor(rows, "int32", self._rows))
        arguments += self._past(dict(zip(tokens, lengths, strict=True)), tentative=tentative)
        function += "_with_state" if self.has_state else ""
        if any(names):
            assert self._adapters
            function = f"{function}_with_lora"
            arguments += self._adapters.arguments(names, rows)
        with (self._verifying if verifying else self._stepping)(tuple(tokens), lengths):
            logits = self.vm[function](*arguments)[0]
        self._keep(logits)

    def forward_tile(self, sequence: int, pixels: Array) -> None:
        """Run a step whose tokens are those of one tile of an image."""
        assert self._tower
        self._start([sequence])
        embedded = self._tower.embeddings(pixels)
        count, hidden = shape_of(embedded)
        function = self.vm["prefill_image" if self._tower.bidirectional else "prefill"]
        with self._stepping((sequence,), (count,)):
            x = builtin("reshape")(embedded, (1, count, hidden))
            self._keep(function(x, *self._past({sequence: count}))[0])

    def _past(self, lengths: Mapping[int, int], *, tentative: bool = False) -> list[Any]:
        """A step's arguments from the cache to the weights."""
        if not self._layer_cache:
            return [self.cache, self.params]
        state = self._layer_cache.step(lengths, tentative=tentative)
        return [self.cache, ffi.array(state), self.params]

    def tile_embeddings(self, pixels: Array) -> Array:
        assert self._tower
        return to_numpy(self._tower.embeddings(pixels))

    def _start(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            if sequence not in self._started:
                builtin("kv_state_add_sequence")(self.cache, sequence)
                self._started.add(sequence)

    def _keep(self, logits: Any) -> None:
        *counts, width = shape_of(logits)
        self._logits = view(logits, (math.prod(counts), width), "float32")

    @contextmanager
    def _stepping(self, *batch: tuple[int, ...]) -> Iterator[None]:
        builtin("kv_state_begin_forward")(self.cache, *batch)
        yield
        builtin("kv_state_end_forward")(self.cache)

    @contextmanager
    def _verifying(self, sequences: tuple[int, ...], lengths: tuple[int, ...]) -> Iterator[None]:
        """A step whose keys join the cache before attention, as a decoded token's do.

        TVM does that only for a step that continues a tree of tokens. So the last token of the
        sequence with the longest draft is taken out, and its place reserved again as a tree's root.
        Its keys are still there. No other sequence may share that token's page.
        """
        first = sequences[lengths.index(max(lengths))]
        builtin("kv_state_popn")(self.cache, first, 1)
        builtin("kv_state_begin_forward")(self.cache, (first,), (1,), (-1,))
        parents = tuple(
            node - (sequence != first)
            for sequence, length in zip(sequences, lengths, strict=True)
            for node in range(length)
        )
        with self._stepping(sequences, lengths, parents):
            yield
        whole = tuple(length - 1 for length in lengths)
        builtin("attention_kv_cache_commit_accepted_token_tree_nodes")(self.cache, sequences, whole)

    def logits(self, first: int = 0, count: int | None = None) -> Array:
        """Copy rows of the last step's logits from the device, by default all."""
        rows, width = shape_of(self._logits)
        shape = (rows - first if count is None else count, width)
        return to_numpy(view(self._logits, shape, "float32", 4 * first * width))

    def sample(self, draws: Sequence[tuple[int, Draw]]) -> list[Drawn | None]:
        """Make draws from rows of the last step's logits, on the GPU."""
        assert self._sampler
        return self._sampler.sample(self._logits, draws)

    def step(
        self,
        function: str,
        tokens: Mapping[int, Sequence[int]],
        scored: Collection[int] = (),
        adapters: Mapping[int, str | None] | None = None,
    ) -> Array:
        """Run a step as `forward` does, and return its logits."""
        self.forward(function, tokens, scored, adapters)
        return self.logits()

    def propose(
        self, wishes: Mapping[int, Wish], running: Collection[int]
    ) -> dict[int, list[Drawn]]:
        """The draft model's continuations of some of the `running` sequences."""
        return self._draft.propose(wishes, running)

    def prefill(
        self, tokens: Sequence[int], sequence: int = 0, adapter: str | None = None
    ) -> Array:
        for start in range(0, len(tokens), self.chunk):
            chunk = tokens[start : start + self.chunk]
            logits = self.step("prefill", {sequence: chunk}, (), {sequence: adapter})
        return np.asarray(logits[0])

    def decode(self, token: int, sequence: int = 0, adapter: str | None = None) -> Array:
        return np.asarray(self.step("decode", {sequence: [token]}, (), {sequence: adapter})[0])

    def logits_after(self, tokens: Sequence[int], adapter: str | None = None) -> Array:
        """The logits that follow some tokens, by way of both a prefill and a decode."""
        self.prefill(tokens[:-1], adapter=adapter)
        logits = self.decode(tokens[-1], adapter=adapter)
        self.remove_sequence()
        return logits

    def checkpoint(self, sequence: int, key: Hashable, lasting: bool = True) -> None:
        """Save what a fork at a sequence's present length will need, for as long as it has room."""
        if self._layer_cache:
            self._layer_cache.save(sequence, key, lasting=lasting)

    def checkpoints(self) -> set[Hashable]:
        return self._layer_cache.checkpoints if self._layer_cache else set()

    def fork(self, sequence: int, child: int, length: int, checkpoint: Hashable = None) -> None:
        """Begin `child` with a sequence's first tokens. A state needs their `checkpoint`."""
        builtin("kv_state_fork_sequence")(self.cache, sequence, child, length)
        self._started.add(child)
        if self._layer_cache:
            self._layer_cache.restore(child, checkpoint)

    def split_first_page(self, sequence: int) -> None:
        """Make a sequence's first page a block of TVM's cache, as a fork there would."""
        builtin("kv_state_fork_sequence")(self.cache, sequence, _SCRATCH_SEQUENCE, PAGE)
        builtin("kv_state_remove_sequence")(self.cache, _SCRATCH_SEQUENCE)

    def can_pop(self, sequence: int, count: int) -> bool:
        """Whether a sequence's last tokens can be taken back. Those of a draft always can."""
        return not self._layer_cache or self._layer_cache.can_pop(sequence, count)

    def pop_tokens(self, sequence: int, count: int) -> None:
        if self._layer_cache:
            self._layer_cache.pop(sequence, count)
        builtin("kv_state_popn")(self.cache, sequence, count)

    def retire(self, sequence: int, count: int) -> None:
        """Take back any number of tokens, of a sequence that will only be forked from now on."""
        if self._layer_cache:
            self._layer_cache.remove(sequence)
        builtin("kv_state_popn")(self.cache, sequence, count)

    def free_pages(self) -> int:
        return int(builtin("attention_kv_cache_get_num_available_pages")(self.cache))

    def remove_sequence(self, sequence: int = 0) -> None:
        if sequence in self._started:
            builtin("kv_state_remove_sequence")(self.cache, sequence)
            self._started.remove(sequence)
        if self._layer_cache:
            self._layer_cache.remove(sequence)

    def top(self, logits: Array) -> int:
        """The likeliest token by the library's own softmax, which is how MLC's engine finds it."""
        require_finite(logits)
        arguments = (self.vm.tensor(values, "float32") for values in (logits[None, None], [0]))
        return int(to_numpy(self.vm["softmax_with_temperature"](*arguments)).argmax())

    def fitted(self, prompt: list[int], answer_tokens: int) -> list[int]:
        """A prompt, cut to its end if the whole would leave no room for the answer."""
        return prompt[-max(self.max_model_len - answer_tokens, 1) :]

    def generate(
        self,
        prompt: Sequence[int],
        limit: int,
        stop: Collection[int] = (),
        adapter: str | None = None,
    ) -> Iterator[int]:
        """The greedy continuation of one sequence."""
        count = min(limit, self.max_model_len - len(prompt))
        logits = self.prefill(prompt, adapter=adapter)
        try:
            for made in range(1, count + 1):
                token = self.top(logits)
                if token in stop:
                    return
                yield token
                if made < count:
                    logits = self.decode(token, adapter=adapter)
        finally:
            self.remove_sequence()
