"""OpenAI's embeddings, and reranking in the shape that vLLM and llama.cpp share."""

import base64
import json
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, StrictInt, Tag
from typing_extensions import Self

from modelkiln._util.tensors import Array
from modelkiln._util.text import some
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.chat.prompter import OverlongError
from modelkiln.runtime.pooling.encoder import Input
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.pooling.scheduler import PoolingRequest
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.protocol import overflow, parse_body
from modelkiln.runtime.serve.replies import Json
from modelkiln.runtime.serve.unsupported import refuse_unsupported

MOST_INPUTS = 2048
_Ids = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(fail_fast=True)]


@dataclass(frozen=True)
class ServedEncoder:
    name: str
    version: str
    form: InputFormat
    dimensions: int
    """The length of its whole vectors."""


class PoolingBody(BaseModel, ABC):
    """What both kinds of request have."""

    model_config = ConfigDict(extra="allow")
    input_key: ClassVar[str]

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """The most tokens that an input keeps, as in vLLM. -1 is the model's limit."""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        asked = parse_body(cls, body)
        refuse_unsupported(asked.model_extra or {})
        return asked

    def prepare(self, model: ServedEncoder) -> PoolingRequest:
        asked, context = self.truncate_prompt_tokens, model.form.context
        try:
            return PoolingRequest(self._inputs(model, context if asked == -1 else asked))
        except OverlongError as error:
            raise overflow(context, error, self.input_key) from None
        except ConversationError as error:
            raise ApiError(400, str(error), "invalid_value", self.input_key) from None

    def reply(self, model: ServedEncoder, request: PoolingRequest) -> str:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), request.tokens)
        head = {"object": "list", "model": model.name, "system_fingerprint": model.version}
        return json.dumps(head | self._results(model, np.array(request.rows)) | {"usage": usage})

    @abstractmethod
    def _inputs(self, model: ServedEncoder, truncate: int | None) -> list[Input]: ...

    @abstractmethod
    def _results(self, model: ServedEncoder, rows: Array) -> Json: ...


def _as_batch(value: object) -> object:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


def _text_or_ids(value: object) -> str:
    return "ids" if isinstance(value, list) else "text"


_Input = Annotated[
    Annotated[str, Tag("text")] | Annotated[_Ids, Tag("ids")], Discriminator(_text_or_ids)
]


class Embeddings(PoolingBody):
    input_key = "input"

    input: Annotated[
        list[_Input],
        Field(min_length=1, max_length=MOST_INPUTS, fail_fast=True),
        BeforeValidator(_as_batch),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None

    def _inputs(self, model: ServedEncoder, truncate: int | None) -> list[Input]:
        self._require_dimensions(model)
        form = model.form
        return [
            form.text(each, self.prompt_name, truncate)
            if isinstance(each, str)
            else form.tokens(each, truncate)
            for each in self.input
        ]

    def _require_dimensions(self, model: ServedEncoder) -> None:
        pooling, asked = model.form.pooling, self.dimensions
        listed = pooling.matryoshka if isinstance(pooling.matryoshka, list) else []
        allowed = sorted({*listed, pooling.truncate_dim or model.dimensions, model.dimensions})
        if asked is None or asked in allowed:
            return
        if pooling.matryoshka is not True:
            cause = f"this model was trained for {some(list(map(str, allowed)))} alone"
        elif asked > model.dimensions:
            cause = f"this model has {model.dimensions}"
        else:
            return
        raise ApiError(400, f"dimensions: {cause}. Leave it out.", "invalid_value", "dimensions")

    def _results(self, model: ServedEncoder, rows: Array) -> Json:
        vectors = model.form.vectors(rows, self.dimensions).astype("<f4")
        packed = self.encoding_format == "base64"
        written = (
            base64.b64encode(v.tobytes()).decode() if packed else v.tolist() for v in vectors
        )
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(written)]
        return {"data": data}


def _text_of(document: object) -> object:
    return document["text"] if isinstance(document, dict) and "text" in document else document


class Rerank(PoolingBody):
    input_key = "documents"

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]] = Field(
        min_length=1, max_length=MOST_INPUTS, fail_fast=True
    )
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None

    def _inputs(self, model: ServedEncoder, truncate: int | None) -> list[Input]:
        return model.form.ranking(self.query, self.documents, truncate)

    def _results(self, model: ServedEncoder, rows: Array) -> Json:
        scores, results = model.form.scores(rows), []
        for index in np.argsort(-scores, kind="stable")[: self.top_n or None].tolist():
            results.append({"index": index, "relevance_score": float(scores[index])})
            if self.return_documents is not False:
                results[-1]["document"] = {"text": self.documents[index]}
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results}
