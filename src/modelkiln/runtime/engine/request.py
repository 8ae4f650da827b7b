"""One answer that the engine works on, and what each step adds to it."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from modelkiln._util.tensors import Array
from modelkiln.errors import InputError
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.image_processor import Tile
from modelkiln.runtime.engine.logprobs import Logprob, logprob_of
from modelkiln.runtime.engine.sampling import Sampler

FinishReason = Literal["stop", "length"]


class PromptLengthError(InputError):
    """A prompt is empty, or leaves no room for an answer."""


def require_room(prompt: list[int], max_model_len: int) -> None:
    if not 0 < len(prompt) < max_model_len:
        raise PromptLengthError(
            f"The prompt has {len(prompt)} tokens, and this model takes 1 to {max_model_len - 1}. "
            "Change its length."
        )


class Prefix(NamedTuple):
    """A prompt up to the end of one of its chunks."""

    length: int
    digest: bytes


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int | None
    sampler: Sampler
    detokenizer: Detokenizer
    logprobs: int | None = None
    """How many of the likeliest tokens come with each log-probability. None asks for none."""
    prompt_logprobs: list[Logprob] | None = None
    """Where a list is given, the engine fills it for each token of the prompt but the first."""
    adapter: str | None = None
    """The name of the LoRA adapter that answers. None is the base model."""
    tiles: Sequence[Tile] = ()
    """The tiles of the prompt's images. Each is prefilled in a step of its own."""
    generated: list[int] = field(default_factory=list)
    aborted: bool = False
    """Whether the client has left, so that the next step frees the request's KV cache."""
    id: int = field(default_factory=itertools.count().__next__)
    prefixes: list[Prefix] = field(default_factory=list)
    """Where the engine may reuse the prompt up to, and where a CPU cuts it into chunks."""
    checkpoints: set[int] = field(default_factory=set)
    """The lengths at which a model's state is worth saving, so that a GPU ends a step there too."""
    computed: int = 0
    """How many of its tokens are in the KV cache."""
    cached_tokens: int = 0
    """How many tokens of the prompt came from the prefix cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """How many of the drafted tokens became part of the answer."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None

    @property
    def computed_prefixes(self) -> list[Prefix]:
        return [prefix for prefix in self.prefixes if prefix.length <= self.computed]

    @property
    def next_tile(self) -> Tile | None:
        """The tile that the request's next tokens are, if they are one."""
        return next((tile for tile in self.tiles if tile.start == self.computed), None)

    def next_tokens(self, chunk: int | None = None) -> list[int]:
        """The answer's next token. Of the prompt, a `chunk` if given, or up to its next prefix."""
        start = self.computed
        if start >= len(self.prompt):
            return [self.generated[start - len(self.prompt)]]
        ends = (prefix.length for prefix in self.prefixes if prefix.length > start)
        if not chunk or self.next_tile:
            return self.prompt[start : next(ends, None)]
        stops = (start + chunk, *self.checkpoints, *(tile.start for tile in self.tiles))
        return self.prompt[start : min(stop for stop in stops if stop > start)]

    def advance(
        self, logits: Array, stop_ids: Collection[int], max_model_len: int
    ) -> "RequestOutput":
        """Sample the answer's next token from its logits."""
        if self.max_tokens == 0:
            return RequestOutput(self, finish_reason="length")
        token = self.sampler.sample(logits)
        logprob = None if self.logprobs is None else logprob_of(token, logits, self.logprobs)
        return self.append(token, stop_ids, max_model_len, logprob)

    def append(
        self,
        token: int,
        stop_ids: Collection[int],
        max_model_len: int,
        logprob: Logprob | None = None,
    ) -> "RequestOutput":
        """Add a token that the sampler has taken to the answer."""
        self.generated.append(token)
        detokenizer, is_stop = self.detokenizer, token in stop_ids
        if (grammar := self.sampler.grammar) and grammar.decides_end:
            detokenizer.ignore_stops()
        text = "" if is_stop else detokenizer.add(token)
        reason: FinishReason
        if is_stop or detokenizer.stopped:
            reason = "stop"
        elif len(self.generated) == self.max_tokens or self.length == max_model_len:
            reason = "length"
        else:
            return RequestOutput(self, text, logprob=logprob)
        return RequestOutput(self, text + detokenizer.rest(), reason, logprob)


@dataclass(frozen=True)
class RequestOutput:
    """What one step adds to an answer. The last has a finish reason or an error."""

    request: Request
    text: str = ""
    finish_reason: FinishReason | None = None
    logprob: Logprob | None = None
    error: InputError | None = None
