"""One of a task's adapters as the planner sees it, and the refusals of one that cannot serve."""

from functools import cached_property

from modelkiln.checks import answers
from modelkiln.errors import InputError, about
from modelkiln.families import Transformer
from modelkiln.manifest.builds import AdapterSpec
from modelkiln.pipeline import keys
from modelkiln.pipeline.build_plan import AdapterPlan, PromptFormat
from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.chat.messages import ConversationError, exchange
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.runtime.engine.lora import loaded_bytes
from modelkiln.source import Source
from modelkiln.source.adapted import AdaptedSource
from modelkiln.source.base import TEMPLATE_FILES, TOKENIZER_FILES
from modelkiln.source.prompts import Prompt, choose_prompt
from modelkiln.source.prompts.proof import CONVERSATIONS
from modelkiln.source.unmerged import UnmergedAdapter, cannot_keep_apart
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.weights import adapter as conversion
from modelkiln.weights.lora import lora_modules


class ResolvedAdapter:
    """Its key needs only its config and commit, so the rest is read late."""

    def __init__(
        self, name: str, spec: AdapterSpec, base: Source, source: Source, transformer: Transformer
    ) -> None:
        self.spec, self._subject, self._transformer = spec, f"Its adapter {name}", transformer
        if isinstance(base, AdaptedSource):
            raise InputError(
                f"{base.adapter.label} is itself an adapter. Give its base as the model."
            )
        with about(self._subject):
            self._unmerged, self.commit = UnmergedAdapter(base, source), source.commit
        self.license = spec.license or source.license
        self.key = keys.adapter(spec, self.commit, conversion.REVISION)

    @cached_property
    def _ranks(self) -> list[int]:
        with about(self._subject):
            return conversion.ranks_of(self._transformer, self._unmerged)

    @property
    def memory(self) -> int:
        return loaded_bytes(
            self._ranks, [module.shape for module in lora_modules(self._transformer)]
        )

    @property
    def file_bytes(self) -> int:
        """About the size of its files in a version."""
        pairs = zip(self._ranks, lora_modules(self._transformer), strict=True)
        return sum(4 + 2 * rank * (sum(module.shape) + 1) for rank, module in pairs) + 2500

    def own_prompt(self, model: SourceModel) -> Prompt | None:
        """The model's prompt format with the adapter's system message, if it has one."""
        if self.spec.system_message is None:
            return None
        spec = model.spec.model_copy(update={"system_message": self.spec.system_message})
        with about(self._subject):
            prompt = choose_prompt(spec, model.vocabulary)
            answers.require_room_after_system_message(
                prompt.prompter(model.vocabulary), model.context
            )
        return prompt

    def plan(self, model: SourceModel, *, reuse: bool) -> AdapterPlan:
        """Refuse the adapter, or say how it is made."""
        _, prompt = self._ranks, self.own_prompt(model)
        with about(self._subject):
            doubt = self._unmerged.doubt_about_base()
            if not reuse:
                self._require_same_prompts(model)
        return AdapterPlan(
            key=self.key,
            commit=self.commit,
            pins=dict(self._unmerged.source.pins),
            license=self.license,
            prompt=PromptFormat.of(prompt) if prompt else None,
            reuse=reuse,
            warnings=[f"{self._subject}: {doubt}"] if doubt else [],
        )

    def _require_same_prompts(self, model: SourceModel) -> None:
        """Refuse an adapter that was saved with other tokens or another template than its base."""
        if self._unmerged.source.files.isdisjoint({*TOKENIZER_FILES, *TEMPLATE_FILES}):
            return
        vocabulary = read_vocabulary(self._unmerged.merged, self._transformer.vocab_size)
        if vocabulary.ids != model.vocabulary.ids:
            raise cannot_keep_apart("its tokenizer has other tokens than the base's")
        own = choose_prompt(model.spec, vocabulary).prompter(vocabulary)
        new_stops = {*own.template["stop_token_ids"]} - {*model.prompter.template["stop_token_ids"]}
        if _prompts(own) != _prompts(model.prompter) or new_stops:
            raise cannot_keep_apart("it was saved with another chat template or end token")


def _prompts(prompter: Prompter) -> list[list[int]] | None:
    try:
        return [prompter.chat_prompt(exchange(*each)) for each in CONVERSATIONS if not each[0]]
    except ConversationError:
        return None
