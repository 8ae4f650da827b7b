"""OpenAI's text completions: the request, and each of its choices."""

import codecs
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, StrictInt, Tag, model_validator
from typing_extensions import Self

from modelkiln.runtime.engine.grammar import Grammar
from modelkiln.runtime.engine.logprobs import Logprob
from modelkiln.runtime.engine.request import Request, RequestOutput
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.protocol import MOST_CHOICES, MOST_LOGPROBS, Completion, ServedModel
from modelkiln.runtime.serve.replies import Choice, Json

_TEXT_TOKENS = 16
"""How far OpenAI continues a text when no limit is given."""
_MOST_ECHOED = 500_000
"""The most log-probabilities of prompts' tokens in one reply, which bounds its memory."""


def _as_prompts(value: Any) -> object:
    """A list of prompts, from one text or one list of token ids."""
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def _none_if_false(value: object) -> object:
    return None if value is False else value


_Tokens = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(fail_fast=True)]
_Prompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[_Tokens, Tag("tokens")],
    Discriminator(lambda prompt: "tokens" if isinstance(prompt, list) else "text"),
]


class TextCompletion(Completion):
    prompt_key = "prompt"
    id_prefix = "cmpl"

    prompt: Annotated[
        list[_Prompt],
        Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool | None = None
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None, BeforeValidator(_none_if_false)
    ] = None

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise ValueError(f"the prompts times n may be {MOST_CHOICES} at most")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    def _kind(self) -> str:
        return "text_completion"

    def _named_tokens(self) -> dict[str, list[int]]:
        given = [max(prompt, default=0) for prompt in self.prompt if isinstance(prompt, list)]
        return super()._named_tokens() | {"prompt": given}

    def _max_tokens(self, model: ServedModel) -> int | None:
        if self.max_tokens == 0:
            return 0
        if self.max_new_tokens is None and "max_tokens" not in self.model_fields_set:
            return _TEXT_TOKENS
        return super()._max_tokens(model)

    def _choices(self, model: ServedModel) -> list[Choice]:
        schema = self._answer_schema()
        grammar = None if schema is None else partial(Grammar, model.grammars.compile(schema))
        choices = [c for prompt in self.prompt for c in self._answers(model, prompt, grammar)]
        scored = sum(len(c.request.prompt) for c in choices if c.request.scores_prompt)
        if scored * (1 + (self.logprobs or 0)) > _MOST_ECHOED:
            message = (
                f"A reply may echo {_MOST_ECHOED:,} log-probabilities. Send fewer prompts at once, "
                "or ask for fewer logprobs."
            )
            raise ApiError(400, message, "invalid_value", "logprobs")
        return choices

    def _answers(
        self, model: ServedModel, given: str | list[int], new_grammar: Callable[[], Grammar] | None
    ) -> list[Choice]:
        """The `n` choices of one prompt. Token ids are taken as they are, with no start token."""
        dialogue, choices = model.dialogue, list[Choice]()
        if isinstance(given, str):
            prompt, text = dialogue.bare_prompt(given, model.max_model_len), given
        else:
            prompt, text = given, dialogue.tokenizer.decode(given, skip_special_tokens=False)
        for sampler in self._samplers(model, prompt, new_grammar):
            detokenizer = dialogue.continuation(self.stop or ())
            request = Request(prompt, self._max_tokens(model), sampler, detokenizer, self.logprobs)
            if self.echo and self.logprobs is not None:
                request.prompt_logprobs = []
            choices.append(TextChoice(request, model, text if self.echo else None))
        return choices


class TextChoice(Choice):
    def __init__(self, request: Request, model: ServedModel, echo: str | None) -> None:
        """`echo` is the prompt's text, if the choice begins with that."""
        self.request, self._model, self._echo = request, model, echo
        self._transformer = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        text = (self._echo or "") + "".join(output.text for output in outputs)
        logprobs, self._echo = self._logprobs(outputs), None
        return {"text": text, "logprobs": logprobs, "finish_reason": outputs[-1].finish_reason}

    def chunks(self, output: RequestOutput) -> list[Json]:
        chunk = self.whole([output]) | {"finish_reason": None}
        chunks = [chunk] if chunk["text"] or chunk["logprobs"] else []
        if output.finish_reason:
            chunks.append({"text": "", "logprobs": None, "finish_reason": output.finish_reason})
        return chunks

    def _logprobs(self, outputs: Sequence[RequestOutput]) -> Json | None:
        """The log-probabilities of these outputs' tokens, after any that are yet to be echoed."""
        if self.request.logprobs is None:
            return None
        scores: list[Logprob | None] = [output.logprob for output in outputs if output.logprob]
        tokens = [score.token for score in scores if score]
        if self._echo is not None:
            prompt, spelled = self.request.prompt, self._model.token_bytes
            tokens = [*prompt, *tokens]
            scores = [None, *(self.request.prompt_logprobs or ()), *scores]
            # A start token, or a space that the tokenizer put first, is not in the text.
            written = b"".join(spelled[token] for token in prompt).decode(errors="replace")
            self._offset = len(self._echo) - len(written)
        return {
            "tokens": [self._model.token_bytes.text(token) for token in tokens],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": [self._next_offset(token) for token in tokens],
        }

    def _top(self, score: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (score.top | {score.token: score.logprob}).items():
            top.setdefault(self._model.token_bytes.text(token), logprob)
        return top

    def _next_offset(self, token: int) -> int:
        start = max(self._offset, 0)
        self._offset += len(self._transformer.decode(self._model.token_bytes[token]))
        return start
