"""The replies of OpenAI's chat and text completions."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from modelkiln.runtime.chat.reasoning import ReasoningParser
from modelkiln.runtime.engine.scheduler import FinishReason, Request


class Reply(ABC):
    """The JSON objects of one answer: the whole of it, or each chunk."""

    def __init__(self, request: Request, model: str, kind: str, id_prefix: str) -> None:
        self.request = request
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def whole(self, text: str, finish_reason: FinishReason | None) -> dict[str, Any]: ...

    @abstractmethod
    def chunks(self, text: str, finish_reason: FinishReason | None) -> list[dict[str, Any]]: ...

    def _choice(self, finish_reason: FinishReason | None, **content: object) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}

    def usage(self) -> dict[str, Any]:
        counts = {
            "prompt_tokens": len(self.request.prompt),
            "completion_tokens": len(self.request.generated),
            "total_tokens": self.request.length,
        }
        return {**self._head, "choices": [], "usage": counts}


class TextReply(Reply):
    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model, "text_completion", "cmpl")

    def whole(self, text: str, finish_reason: FinishReason | None) -> dict[str, Any]:
        return self._choice(finish_reason, text=text)

    def chunks(self, text: str, finish_reason: FinishReason | None) -> list[dict[str, Any]]:
        chunks = [self._choice(None, text=text)] if text else []
        return [*chunks, self._choice(finish_reason, text="")] if finish_reason else chunks


class ChatReply(Reply):
    def __init__(
        self, request: Request, model: str, thinking: ReasoningParser, *, stream: bool
    ) -> None:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        super().__init__(request, model, kind, "chatcmpl")
        self._thinking, self._role = thinking, {"role": "assistant"}

    def _message(self, reasoning: str = "", content: str = "") -> dict[str, str]:
        """A message or a delta. Only the first of a reply has the role."""
        message, self._role = {**self._role, "content": content}, {}
        if reasoning:
            message["reasoning_content"] = reasoning
        return message

    def whole(self, text: str, finish_reason: FinishReason | None) -> dict[str, Any]:
        delta = self._thinking.add(text, last=True)
        return self._choice(finish_reason, message=self._message(*delta))

    def chunks(self, text: str, finish_reason: FinishReason | None) -> list[dict[str, Any]]:
        delta, chunks = self._thinking.add(text, last=bool(finish_reason)), []
        if any(delta):
            chunks.append(self._choice(None, delta=self._message(*delta)))
        if finish_reason:
            chunks.append(self._choice(finish_reason, delta=self._message()))
        return chunks
