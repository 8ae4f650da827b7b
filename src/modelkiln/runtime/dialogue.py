"""Turns a question into tokens and tokens into an answer, from a delivered folder alone."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln._util import text
from modelkiln.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CHAT_CONFIG = "mlc-chat-config.json"


def load_tokenizer(content: str) -> "Tokenizer":
    from tokenizers import Tokenizer  # converting imports this module, and needs none

    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"tokenizer.json does not load: {error}. Fetch it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Dialogue:
    def __init__(self, folder: Path) -> None:
        if not (folder / CHAT_CONFIG).exists():
            raise InputError(f"{folder} has no {CHAT_CONFIG}. Give a folder from `kiln pull`.")
        config = text.read_json(folder / CHAT_CONFIG)
        self.template = config["conv_template"]
        self.context: int = config["context_window_size"]
        self.stop_ids: list[int] = self.template["stop_token_ids"]
        self.tokenizer = load_tokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"))

    def encode(self, content: str) -> list[int]:
        return list(self.tokenizer.encode(content, add_special_tokens=False).ids)

    def render(self, question: str) -> str:
        """The prompt of a first turn, as the engine puts it together."""
        template, roles = self.template, self.template["roles"]
        system = template["system_template"].replace("{system_message}", template["system_message"])
        role = roles["user"] + template["role_content_sep"]
        if system and not template["add_role_after_system_message"]:
            role = ""
        turn = template["role_templates"]["user"].replace("{user_message}", question)
        reply = roles["assistant"] + template["role_empty_sep"]
        return str(system + role + turn + template["seps"][0] + reply)

    @property
    def prefix(self) -> list[int]:
        return list(self.template.get("system_prefix_token_ids") or [])

    def prompt(self, question: str) -> list[int]:
        return self.prefix + self.encode(self.render(question))

    def answer(self, tokens: Iterable[int]) -> Iterator[str]:
        """Pieces of text as they become final, up to the first stop string."""
        stops: list[str] = self.template["stop_str"]
        seen: list[int] = []
        whole, shown = "", 0
        for token in tokens:
            seen.append(token)
            whole = self.tokenizer.decode(seen, skip_special_tokens=False)
            if ends := [whole.index(stop) for stop in stops if stop in whole]:
                whole = whole[: min(ends)]
                break
            begun = [n for stop in stops for n in range(len(stop)) if whole.endswith(stop[:n])]
            final = min(len(whole.rstrip("\ufffd")), len(whole) - max(begun, default=0))
            if final > shown:
                yield whole[shown:final]
                shown = final
        yield whole[shown:]
