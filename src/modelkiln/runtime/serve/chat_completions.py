"""OpenAI's chat completions: the request, and each of its choices."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

from pydantic import Field, model_validator
from typing_extensions import Self

from modelkiln.manifest.chat import Messages
from modelkiln.runtime.chat.image_processor import Tile
from modelkiln.runtime.chat.prompter import THINKING_SWITCH
from modelkiln.runtime.chat.reasoning import ReasoningParser
from modelkiln.runtime.chat.tool_parser import Parsed, ToolCallParser
from modelkiln.runtime.engine.grammar import Grammar
from modelkiln.runtime.engine.request import Request, RequestOutput
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.protocol import MOST_LOGPROBS, Completion, ServedModel
from modelkiln.runtime.serve.replies import Choice, Json
from modelkiln.runtime.serve.tools import NO_TOOLS, ToolUse, call_deltas


class ChatCompletion(ToolUse, Completion):
    prompt_key = "messages"
    id_prefix = "chatcmpl"

    messages: Messages
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def _kind(self) -> str:
        return "chat.completion.chunk" if self.stream else "chat.completion"

    def _prompt(self, model: ServedModel) -> tuple[list[int], list[Tile]]:
        dialogue, effort, variables = model.dialogue, self.reasoning_effort, dict[str, Any]()
        if effort and "reasoning_effort" in dialogue.variables:
            variables["reasoning_effort"] = effort
        if effort and THINKING_SWITCH in dialogue.variables:
            variables[THINKING_SWITCH] = effort != "none"
        variables |= self.chat_template_kwargs or {}
        if self.tools and not dialogue.tool_format:
            raise ApiError(400, NO_TOOLS, "unsupported_parameter", "tools")
        tools = [tool.for_template() for tool in self.tools or ()]
        prompter = dialogue.of_adapter(self._adapter)
        return prompter.prompt_with_tiles(self.messages, variables, model.max_model_len, tools)

    def _choices(self, model: ServedModel) -> list[Choice]:
        dialogue, (prompt, tiles), choices = model.dialogue, self._prompt(model), list[Choice]()
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        thinking, calls, grammar = ReasoningParser(dialogue.tokenizer, prompt), None, None
        self._require_effort(dialogue.variables, always_thinks=thinking.opened_by_prompt)
        answer = self._answer_schema()
        tools, self._warnings = self.callable_tools(dialogue.tool_format)
        if tools and dialogue.tool_format:
            calls = ToolCallParser(dialogue.tool_format, tools, json_answer=answer is not None)
        if tools or answer is not None:
            compiled = model.grammars.compile(
                answer,
                tools,
                must_call=self.must_call,
                parallel=self.may_call_several,
                may_think=not thinking.closed_by_prompt,
            )
            grammar = partial(Grammar, compiled, thinking, calls)
        for sampler in self._samplers(model, prompt, grammar, self._suppressed(model)):
            detokenizer = dialogue.detokenizer(self.stop or ())
            request = Request(
                prompt, self._max_tokens(model), sampler, detokenizer, logprobs, tiles=tiles
            )
            choices.append(ChatChoice(request, model, copy(thinking), copy(calls)))
        return choices

    def _suppressed(self, model: ServedModel) -> list[int]:
        """The token that begins calls, where none is wanted: earlier ones tempt a model."""
        form = model.dialogue.tool_format
        if self.tool_choice != "none" or not form:
            return []
        token = model.dialogue.tokenizer.token_to_id(form.trigger)
        return [marker for marker in model.dialogue.markers if marker == token]

    def _require_effort(self, variables: frozenset[str], *, always_thinks: bool) -> None:
        """Refuse a reasoning effort that the model lacks. "medium" means its usual thinking."""
        if self.reasoning_effort is None or "reasoning_effort" in variables:
            return
        if THINKING_SWITCH in variables:
            efforts = ["none", "medium"]
        else:
            efforts = ["medium"] if always_thinks else ["none", "minimal", "low", "medium"]
        if self.reasoning_effort not in efforts:
            message = f"reasoning_effort: this model has only {', '.join(efforts)}. Leave it out."
            raise ApiError(400, message, "unsupported_value", "reasoning_effort")


class ChatChoice(Choice):
    def __init__(
        self,
        request: Request,
        model: ServedModel,
        thinking: ReasoningParser,
        calls: ToolCallParser | None,
    ) -> None:
        self.request, self._model, self._thinking, self._calls = request, model, thinking, calls
        self._role = {"role": "assistant"}

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        message = self._read("".join(output.text for output in outputs), last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "message": self._with_role(message),
            "logprobs": self._logprobs(outputs),
            "finish_reason": self._finish_reason(outputs[-1]),
        }

    def chunks(self, output: RequestOutput) -> list[Json]:
        delta = self._read(output.text, last=bool(output.finish_reason))
        logprobs, chunks = self._logprobs([output]), list[Json]()
        if any(delta.values()) or (logprobs and logprobs["content"]):
            delta = self._with_role(delta)
            chunks.append({"delta": delta, "logprobs": logprobs, "finish_reason": None})
        if reason := self._finish_reason(output):
            delta = self._with_role({"content": None if self._has_calls else ""})
            chunks.append({"delta": delta, "logprobs": None, "finish_reason": reason})
        return chunks

    @property
    def _has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    def _finish_reason(self, output: RequestOutput) -> str | None:
        reason = output.finish_reason
        return "tool_calls" if reason == "stop" and self._has_calls else reason

    def _read(self, text: str, *, last: bool) -> Json:
        """The message, or the delta, that this text adds."""
        reasoning, text = self._thinking.add(text, last=last)
        content, calls = self._calls.add(text, last=last) if self._calls else Parsed(text, [])
        message: Json = {"content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message |= {"content": content or None, "tool_calls": call_deltas(calls)}
        return message

    def _with_role(self, message: Json) -> Json:
        """A message or a delta as it is sent. Only the first of a choice has the role."""
        message, self._role = self._role | message, {}
        return message

    def _logprobs(self, outputs: Sequence[RequestOutput]) -> Json | None:
        """The log-probabilities of these outputs' tokens, less the one that ends the turn."""
        if self.request.logprobs is None:
            return None
        content = [
            self._token(found.token, found.logprob)
            | {"top_logprobs": [self._token(*other) for other in found.top.items()]}
            for output in outputs
            if (found := output.logprob) and found.token not in self._model.dialogue.stop_ids
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        spelled = self._model.token_bytes
        return {"token": spelled.text(token), "logprob": logprob, "bytes": list(spelled[token])}
