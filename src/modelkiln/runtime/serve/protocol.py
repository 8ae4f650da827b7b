"""The requests and replies of OpenAI's chat and text completions."""

import secrets
import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from typing_extensions import Self

from modelkiln._util.text import decode
from modelkiln.runtime.answer import Answer
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.engine import Request
from modelkiln.runtime.prompter import Turn
from modelkiln.runtime.sampling import Sampler, Sampling

_HARMLESS = """
    model user metadata store service_tier safety_identifier prompt_cache_key parallel_tool_calls
""".split()
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "repetition_penalty": [1],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
"""Values that ask for nothing, beside the empty ones."""


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Completion(BaseModel):
    """What both kinds of request have."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    prompt_key: ClassVar[str]
    id_prefix: ClassVar[str]

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]] | None,
        Field(max_length=16),
        BeforeValidator(_as_list),
    ] = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            asked = cls.model_validate_json(decode(body))
        except UnicodeError:
            raise ApiError(400, "The body is not text. Send JSON in UTF-8.") from None
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            message = f"{param or 'The body'}: {first['msg']}. Correct it, and send it again."
            raise ApiError(400, message, "invalid_value", param) from None
        for key, value in (asked.model_extra or {}).items():
            if value and key not in _HARMLESS and value not in _NEUTRAL.get(key, []):
                message = (
                    f"`kiln serve` does not support {key}. Leave it out, or serve with MLC's "
                    "engine, which has tools, grammars, logprobs and several choices."
                )
                raise ApiError(400, message, "unsupported_parameter", key)
        return asked

    def _request(self, dialogue: Dialogue, prompt: list[int], answer: Answer) -> Request:
        """What is not given comes from mlc-chat-config.json, as in MLC's engine."""
        how = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
        for source in (dialogue.config, vars(self)):
            how |= {key: source[key] for key in how if source.get(key) is not None}
        return Request(prompt, self.max_tokens, Sampler(Sampling(**how, seed=self.seed)), answer)

    @abstractmethod
    def request(self, dialogue: Dialogue) -> Request: ...

    @abstractmethod
    def kind(self) -> str: ...

    @abstractmethod
    def content(self, text: str, *, first: bool) -> dict[str, Any]: ...


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], BeforeValidator(_as_parts)]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class ChatCompletion(Completion):
    prompt_key, id_prefix = "messages", "chatcmpl"

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def request(self, dialogue: Dialogue) -> Request:
        turns, system = [], []
        for message in self.messages:
            if message.role == "user" or message.role == "assistant":
                turns.append(Turn(message.role, message.text))
            else:
                system.append(message.text)
        prompt = dialogue.prompt_of(turns, "\n\n".join(system) if system else None)
        return self._request(dialogue, prompt, dialogue.answer(self.stop or ()))

    def kind(self) -> str:
        return "chat.completion.chunk" if self.stream else "chat.completion"

    def content(self, text: str, *, first: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if first else {}
        return {"delta" if self.stream else "message": {**role, "content": text}}


class TextCompletion(Completion):
    prompt_key, id_prefix = "prompt", "cmpl"

    prompt: Annotated[list[str], Field(min_length=1, max_length=1), BeforeValidator(_as_list)]
    max_tokens: int | None = Field(16, ge=1)

    def request(self, dialogue: Dialogue) -> Request:
        prompt = dialogue.bare_prompt(self.prompt[0])
        return self._request(dialogue, prompt, dialogue.continuation(self.stop or ()))

    def kind(self) -> str:
        return "text_completion"

    def content(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}


class Reply:
    """The JSON objects of one answer: the whole of it, or each chunk."""

    def __init__(self, asked: Completion, request: Request, model: str) -> None:
        self._asked, self._request, self._first = asked, request, True
        self._head = {
            "id": f"{asked.id_prefix}-{secrets.token_hex(12)}",
            "object": asked.kind(),
            "created": int(time.time()),
            "model": model,
        }

    def text(self, text: str, ending: str | None) -> dict[str, Any]:
        content, self._first = self._asked.content(text, first=self._first), False
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": ending}
        return {**self._head, "choices": [choice]}

    def usage(self) -> dict[str, Any]:
        request = self._request
        counts = {
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(request.made),
            "total_tokens": request.length,
        }
        return {**self._head, "choices": [], "usage": counts}
