"""The format of a case: a chat request or a search, and what its answer must be."""

from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import SchemaError, SchemaValidator, core_schema
from typing_extensions import Self

from modelkiln._util.text import digest
from modelkiln.manifest.chat import Messages, ResponseFormat, Tools
from modelkiln.manifest.fields import Count, Strict, not_blank
from modelkiln.manifest.schema import PromptCheck


@lru_cache(maxsize=16)
def compiled(pattern: str) -> SchemaValidator:
    """A regex in Rust's engine, which never backtracks: its time is in proportion to the text."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))


def _regex(pattern: str) -> str:
    try:
        compiled(pattern)
    except SchemaError as error:
        cause = str(error).rpartition("rror: ")[2].strip().rstrip(".")
        raise ValueError(f"it does not compile: {cause}. Correct it") from None
    return pattern


def _digits_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, BeforeValidator(_digits_as_text), AfterValidator(not_blank)]
Phrases = Annotated[list[Annotated[Text, Field(max_length=2000)]], BeforeValidator(_as_list)]


class ExpectedCall(Strict):
    name: str
    arguments: dict[str, Any] = {}
    """The call has these keys with these values, and may have others."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class Expect(Strict):
    contains: Phrases = []
    not_contains: Phrases = []
    equals: Text | None = None
    regex: Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(_regex)] | None = (
        None
    )
    json_keys: dict[str, Any] | None = Field(default=None, alias="json")
    tool: ExpectedCall | None = None


class CaseEntry(Strict):
    """A case, as a line of JSONL gives it."""

    id: Annotated[Text, Field(max_length=200)] | None = None
    prompt: Text | None = None
    messages: Messages | None = None
    documents: Annotated[list[Text], Field(min_length=2, max_length=1000)] | None = None
    """For an embedder or a reranker, whose answer is the one that it ranks first for the prompt."""
    tools: Tools = None
    response_format: ResponseFormat | None = None
    max_tokens: Count | None = None
    expect: Expect

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.documents and (
            self.messages or self.tools or self.response_format or self.max_tokens
        ):
            raise ValueError("documents go with a prompt, and with nothing else of a chat request")
        if self.expect == Expect():
            raise ValueError(
                "expect is empty, so the case cannot fail. Give it contains, not_contains, "
                "equals, regex, json or tool"
            )
        offered = [tool.function.name for tool in self.tools or ()]
        if (call := self.expect.tool) and call.name not in offered:
            raise ValueError(f"it expects a call of {call.name[:130]!r}. Add that to its tools")
        return self


class Case(CaseEntry):
    """A case with its place."""

    where: str
    """Its file and line, or its place among a task's `prompts`."""
    required: bool = False
    """Whether failing it stops a build, as for a task's `prompts`."""
    adapter: str | None = None
    """The adapter that answers it. None is the base model."""

    @classmethod
    def of(cls, entry: CaseEntry, where: str) -> "Case":
        return cls.model_construct(**dict(entry), where=where)

    @classmethod
    def inline(cls, check: PromptCheck, number: int) -> "Case":
        return cls.model_construct(
            prompt=check.prompt,
            max_tokens=check.max_tokens,
            expect=Expect(contains=check.must_contain, not_contains=check.must_not_contain),
            where=f"prompts[{number}]",
            required=True,
        )

    @property
    def label(self) -> str:
        own = self.id or self.where
        return f"{self.adapter}: {own}" if self.adapter else own

    @property
    def conversation(self) -> list[dict[str, Any]]:
        return self.messages or [{"role": "user", "content": self.prompt}]

    @property
    def is_plain(self) -> bool:
        """Whether it is one user's message, with no tools or format."""
        return not (self.messages or self.tools or self.response_format)

    @property
    def request(self) -> dict[str, Any]:
        """The body of its chat completion."""
        keys = {"tools", "response_format", "max_tokens", "documents"}
        given = self.model_dump(include=keys, by_alias=True, exclude_none=True)
        model = {"model": self.adapter} if self.adapter else {}
        return {"messages": self.conversation, **given, **model}

    @cached_property
    def request_key(self) -> str:
        """A digest of all that decides a version's answer. A model sees the order of keys."""
        return digest(repr(self.request))
