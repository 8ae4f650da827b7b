"""The replies of OpenAI's chat and text completions."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from modelkiln.runtime.chat.reasoning import ThinkingParser
from modelkiln.runtime.engine.scheduler import Ending, Request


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
    def whole(self, text: str, ending: Ending | None) -> dict[str, Any]: ...

    @abstractmethod
    def chunks(self, text: str, ending: Ending | None) -> list[dict[str, Any]]: ...

    def _choice(self, ending: Ending | None, **content: object) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": ending}
        return {**self._head, "choices": [choice]}

    def usage(self) -> dict[str, Any]:
        counts = {
            "prompt_tokens": len(self.request.prompt),
            "completion_tokens": len(self.request.made),
            "total_tokens": self.request.length,
        }
        return {**self._head, "choices": [], "usage": counts}


class TextReply(Reply):
    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model, "text_completion", "cmpl")

    def whole(self, text: str, ending: Ending | None) -> dict[str, Any]:
        return self._choice(ending, text=text)

    def chunks(self, text: str, ending: Ending | None) -> list[dict[str, Any]]:
        chunks = [self._choice(None, text=text)] if text else []
        return [*chunks, self._choice(ending, text="")] if ending else chunks


class ChatReply(Reply):
    def __init__(
        self, request: Request, model: str, thinking: ThinkingParser, *, stream: bool
    ) -> None:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        super().__init__(request, model, kind, "chatcmpl")
        self._thinking, self._role = thinking, {"role": "assistant"}

    def _message(self, reasoning: str = "", content: str = "") -> dict[str, str]:
        """Only the first message of a reply has the role."""
        message, self._role = {**self._role, "content": content}, {}
        if reasoning:
            message["reasoning_content"] = reasoning
        return message

    def whole(self, text: str, ending: Ending | None) -> dict[str, Any]:
        return self._choice(ending, message=self._message(*self._thinking.add(text, last=True)))

    def chunks(self, text: str, ending: Ending | None) -> list[dict[str, Any]]:
        said, chunks = self._thinking.add(text, last=bool(ending)), []
        if any(said):
            chunks.append(self._choice(None, delta=self._message(*said)))
        if ending:
            chunks.append(self._choice(ending, delta=self._message()))
        return chunks
