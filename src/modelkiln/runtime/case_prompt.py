"""A case as the tokens of a prompt, and whether a model can be asked it at all."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from modelkiln.cases.schema import Case
from modelkiln.errors import InputError
from modelkiln.runtime.chat.arguments.schema import SchemaError
from modelkiln.runtime.chat.chat_config import is_pooled
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import THINKING_TAGS, ConversationError
from modelkiln.runtime.chat.prompter import OverlongError, Prompter
from modelkiln.runtime.chat.reasoning import ReasoningParser
from modelkiln.runtime.chat.tool_format import ToolFormat
from modelkiln.runtime.engine.grammar_schema import EnforcedSchema
from modelkiln.runtime.pooling.encoder import Input
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.targets import task_in_words

_ANSWER_TOKENS, _WITH_THINKING = 256, 2048
_MOST_PROBLEMS = 20


class CasePrompt(NamedTuple):
    tokens: list[int]
    max_tokens: int

    @property
    def length(self) -> int:
        return len(self.tokens) + self.max_tokens


def open_format(folder: Path, adapters: Iterable[str] = ()) -> Dialogue | InputFormat:
    """What turns cases into tokens for a folder's model, of whichever kind."""
    return InputFormat.of_folder(folder) if is_pooled(folder) else Dialogue(folder, adapters)


def ranking_inputs(case: Case, form: InputFormat) -> list[Input]:
    if not (case.prompt and case.documents):
        raise ConversationError(
            f"This model is {task_in_words(form.task)}. Give the case a prompt and the documents "
            "to rank, in JSONL."
        )
    try:
        return form.ranking(case.prompt, case.documents)
    except OverlongError:
        raise ConversationError(f"A text takes over {form.context} tokens. Shorten it.") from None


def case_prompt(case: Case, prompter: Prompter | InputFormat, context: int) -> CasePrompt:
    """Raises ConversationError for a case that the prompt format or the context has no room for."""
    if isinstance(prompter, InputFormat):
        return CasePrompt([n for each in ranking_inputs(case, prompter) for n in each.ids], 0)
    if case.documents:
        raise ConversationError("A chat model ranks no documents. Remove the case.")
    prompter = prompter.of_adapter(case.adapter)
    if case.tools and not prompter.tool_format:
        raise ConversationError(
            "It has tools, and this model's chat template has no format of calls that modelkiln "
            "knows. Remove the case."
        )
    tools = [tool.for_template() for tool in case.tools or ()]
    tokens = prompter.chat_prompt(case.conversation, most=context, tools=tools)
    if len(tokens) + (case.max_tokens or 1) > context:
        answer = f" and its answer {case.max_tokens}" if case.max_tokens else ""
        raise ConversationError(
            f"The prompt takes {len(tokens)} tokens{answer}, and the context has {context}. "
            f"Shorten it{', or lower its max_tokens' if case.max_tokens else ''}."
        )
    thinks = any(map(prompter.mentions, THINKING_TAGS))
    thinks = thinks and not ReasoningParser(prompter.tokenizer, tokens).closed_by_prompt
    usual = _WITH_THINKING if thinks else _ANSWER_TOKENS
    return CasePrompt(tokens, case.max_tokens or min(usual, context - len(tokens)))


def _require_enforceable(case: Case, calls: ToolFormat | None) -> None:
    """Raises SchemaError for a tool or a format that the server would refuse."""
    for function in (tool.function for tool in case.tools or ()):
        if (schema := function.arguments_schema())["type"] != "object":
            raise SchemaError(f'The parameters of {function.name} need the type "object".')
        EnforcedSchema(schema, strict=bool(function.strict), calls=calls)
    if case.response_format and (asked := case.response_format.asked_schema) is not None:
        EnforcedSchema(asked, strict=True)


def require_askable(cases: Iterable[Case], prompter: Prompter | InputFormat, context: int) -> int:
    """Refuse the cases that a model cannot be asked. Returns the most tokens that one can take."""
    longest, problems = 0, []
    calls = prompter.tool_format if isinstance(prompter, Prompter) else None
    for case in cases:
        try:
            longest = max(longest, case_prompt(case, prompter, context).length)
            _require_enforceable(case, calls)
        except (ConversationError, SchemaError) as error:
            problems.append(f"{case.where}: {error}")
        if len(problems) == _MOST_PROBLEMS:
            break
    if problems:
        raise InputError("\n".join(problems))
    return longest
