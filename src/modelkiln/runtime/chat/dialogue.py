"""The prompts and answers of a delivered folder."""

from collections.abc import Iterable
from pathlib import Path

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG, read_config
from modelkiln.runtime.chat.chat_template import ChatTemplate
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.image_processor import ImageProcessor
from modelkiln.runtime.chat.prompter import Prompter, load_tokenizer
from modelkiln.targets import adapter_settings_file, task_in_words

ENDLESS = 2**31
"""The context of mlc-llm's recurrent models, and of its window that slides for ever."""


class Dialogue(Prompter):
    def __init__(self, folder: Path, adapters: Iterable[str] = ()) -> None:
        self.config = read_config(folder)
        if "pooling" in self.config:
            raise InputError(
                f"{folder} has {task_in_words(self.config['model_task'])}, which does not chat. "
                "Serve it with `kiln serve`, or try it with `kiln evaluate`."
            )
        tokenizer = load_tokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"))
        template = ChatTemplate.of_config(self.config, folder)
        super().__init__(self.config["conv_template"], tokenizer, template)
        if own := self.config.get("image_processor"):
            self.image_processor = ImageProcessor(**own)
        for name in adapters:
            self.adapters[name] = self
            if changes := text.read_json(folder / adapter_settings_file(name))["chat_config"]:
                own = self.config | changes
                self.adapters[name] = Prompter(
                    own["conv_template"], tokenizer, ChatTemplate.of_config(own, folder)
                )
        context: int = self.config["context_window_size"]
        self.context = ENDLESS if context == -1 else context
        self.stop_ids: list[int] = self.template["stop_token_ids"]
        self.sampling = Sampling.read(self.config, CHAT_CONFIG)
        if self.sampling.do_sample is False:  # its temperature of 0 only says so to MLC's engine
            self.sampling.temperature = None

    def detokenizer(self, stops: Iterable[str] = ()) -> Detokenizer:
        return Detokenizer(self.tokenizer, [*self.template["stop_str"], *stops])

    def continuation(self, stops: Iterable[str]) -> Detokenizer:
        """The detokenizer for a bare text's continuation, whose first word keeps its space."""
        return Detokenizer(self.tokenizer, stops, after=self.encode("a"))
