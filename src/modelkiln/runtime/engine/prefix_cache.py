"""Keeps prompts in the KV cache, so that a request prefills only what no other has.

Reuse changes no bit of an answer on the CPU, for two reasons. A token's keys and values depend on
where its chunk began, so only whole chunks of prompts are reused, and where a chunk ends depends on
nothing after it. And TVM attends to a sequence's first block of pages apart from all the others, so
every sequence's first block is one page, whether or not it is shared.

Layers that keep only a window or a state also need a checkpoint at the prefix's end. One is made
after each chunk, but few have room. Those last that are likely to be asked for: at the end of the
first turn, at the prompt's last prefix, and where the prompt parted from an earlier one.
"""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence

from modelkiln.runtime.chat.image_processor import Tile
from modelkiln.runtime.engine.cache_sizes import PAGE, pages_of
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Prefix, Request

_SHORTEST_CHUNK = 32
"""A turn that is shorter shares a chunk with the next, since each chunk reads all the weights."""


def prefixes_of(
    prompt: Sequence[int],
    chunk: int,
    turn_ends: Collection[int],
    adapter: str | None = None,
    tiles: Sequence[Tile] = (),
) -> list[Prefix]:
    """Cut a prompt after each turn and each `chunk` tokens. What is left over is no prefix.

    Each adapter has prefixes of its own, since it gives other keys and values. So has each image,
    and each of its tiles is a chunk.
    """
    prefixes, start, sha256 = [], 0, hashlib.sha256(f"{adapter or ''}\n".encode())
    tile_at = {tile.start: tile for tile in tiles}
    for end, token in enumerate(prompt, 1):
        if tile := tile_at.get(start):
            is_whole = end - start == tile.length
        else:
            ends_turn = end - start >= _SHORTEST_CHUNK and token in turn_ends
            is_whole = end - start == chunk or ends_turn or end in tile_at
        if is_whole:
            sha256.update(array("i", prompt[start:end]).tobytes() + (tile.digest if tile else b""))
            prefixes.append(Prefix(end, sha256.digest()))
            start = end
    return prefixes


def _shared_length(ours: list[Prefix], theirs: list[Prefix]) -> int:
    length = 0
    for own, other in zip(ours, theirs, strict=False):
        if own != other:
            break
        length = own.length
    return length


class PrefixCache:
    """The sequences of ended requests. They take only pages that no running request needs."""

    def __init__(self, model: Model, *, enabled: bool) -> None:
        self._model, self._enabled = model, enabled
        self._kept: dict[int, list[Prefix]] = {}
        """Each sequence that is kept, the least recently used first."""

    def _takes_part(self, request: Request) -> bool:
        """Whether a request shares its prompt. One that scores it needs every token's logits."""
        return self._enabled and not request.scores_prompt

    def choose_checkpoints(self, request: Request, turn_ends: Collection[int]) -> None:
        """Have a new request stop where later ones are likely to begin."""
        if self._model.has_state and self._takes_part(request):
            ends = [p.length for p in request.prefixes if p.length < len(request.prompt)]
            turns = [end for end in ends if request.prompt[end - 1] in turn_ends]
            request.checkpoints = {*turns[:1], *ends[-1:]}

    def reuse(self, request: Request, running: Iterable[Request]) -> None:
        """Move a request on to the longest prefix that a kept or a running sequence has."""
        if not self._takes_part(request) or request.computed >= len(request.prompt):
            return
        wanted = [prefix for prefix in request.prefixes if prefix.length < len(request.prompt)]
        held = {other.id: other.computed_prefixes for other in running if self._takes_part(other)}
        lengths = {
            sequence: _shared_length(wanted, prefixes)
            for sequence, prefixes in (self._kept | held).items()
        }
        parent = max(lengths, key=lengths.__getitem__, default=None)
        if parent is None or lengths[parent] <= request.computed:
            return
        usable = [p for p in wanted if request.computed < p.length <= lengths[parent]]
        if self._model.has_state:
            if lengths[parent] < (self._kept | held)[parent][-1].length:
                request.checkpoints.add(lengths[parent])
            saved = self._model.checkpoints()
            if not (usable := [prefix for prefix in usable if prefix in saved]):
                return
        self._touch(parent)
        self._evict_for(1)  # a fork copies the page in which it falls
        if parent in self._kept or parent in held:
            prefix = usable[-1]
            self._model.remove_sequence(request.id)
            self._model.fork(parent, request.id, prefix.length, prefix)
            if not request.generated:
                request.cached_tokens += prefix.length - request.computed
            request.computed = prefix.length
            self._checkpoint(request)  # a chat's earlier one stops lasting

    def make_room(self, batch: Mapping[Request, Sequence[int]]) -> None:
        """Free the pages that these requests need for these tokens."""
        self._evict_for(
            sum(pages_of(r.computed + len(new)) - pages_of(r.computed) for r, new in batch.items())
        )

    def advance(self, request: Request, count: int) -> None:
        """Count tokens as computed. On the CPU, a first page that they fill becomes a block."""
        if request.computed < PAGE <= request.computed + count and not self._model.gpu:
            self._model.split_first_page(request.id)
        request.computed += count
        self._checkpoint(request)

    def _checkpoint(self, request: Request) -> None:
        if self._model.has_state and self._takes_part(request):
            for prefix in request.computed_prefixes[-1:]:
                if prefix.length == request.computed:
                    self._model.checkpoint(request.id, prefix, prefix.length in request.checkpoints)

    def release(self, request: Request) -> None:
        """Keep what others could reuse of an ended request's sequence, and free the rest."""
        prefixes = request.computed_prefixes if self._takes_part(request) else []
        if not prefixes or any(kept[: len(prefixes)] == prefixes for kept in self._kept.values()):
            self._model.remove_sequence(request.id)
            return
        for sequence, kept in list(self._kept.items()):
            if prefixes[: len(kept)] == kept:
                self._drop(sequence)
        self._model.retire(request.id, request.computed - prefixes[-1].length)
        self._kept[request.id] = prefixes

    def _touch(self, sequence: int) -> None:
        if sequence in self._kept:
            self._kept[sequence] = self._kept.pop(sequence)

    def _drop(self, sequence: int) -> None:
        self._model.remove_sequence(sequence)
        del self._kept[sequence]

    def _evict_for(self, pages: int) -> None:
        while pages and self._kept and self._model.free_pages() < pages:
            self._drop(next(iter(self._kept)))
