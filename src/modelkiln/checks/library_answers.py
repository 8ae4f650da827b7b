"""Has one of a version's libraries answer cases, in the engine that devices run it with."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from modelkiln.backends.base import Compiler, Trial
from modelkiln.cases.grading import Answer
from modelkiln.cases.schema import Case
from modelkiln.runtime.answering import answer_cases
from modelkiln.runtime.case_prompt import case_prompt
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.reasoning import ReasoningParser
from modelkiln.store.records import Version
from modelkiln.targets import Target

_CASES_A_TRIAL = 50


def runnable_libraries(
    version: Version, compilers: Mapping[str, Compiler]
) -> dict[Target, Compiler]:
    """Those of a version's libraries that run on this builder."""
    found = {}
    for library in version.libraries:
        target, compiler = Target.find(library.target), compilers.get(library.compiler)
        if not (target and compiler and target in compiler.targets()):
            continue
        loads = library.runtime in compiler.loads_on()
        obstacle = compiler.obstacle(target, compiler.toolchain.gpu, version.limits)
        if loads and not obstacle:
            found[target] = compiler
    return found


def fastest_library(
    version: Version, compilers: Mapping[str, Compiler], *, all_plain: bool
) -> tuple[Target, Compiler] | None:
    """The version's library that can answer the cases on this builder, a GPU's if there is one."""
    runnable = runnable_libraries(version, compilers).items()
    found = [pair for pair in runnable if all_plain or pair[1].in_our_engine]
    return max(found, key=lambda pair: pair[0].rank(), default=None)


def answers_of(
    compiler: Compiler,
    folder: Path,
    target: Target,
    cases: Iterator[Case],
    longest: int,
    adapters: Collection[str],
) -> Iterable[tuple[Case, Answer]]:
    if compiler.in_our_engine:
        return answer_cases(folder, target, cases, longest, compiler.settings, adapters)
    return _in_trials(compiler, folder, target, cases)


def _in_trials(
    compiler: Compiler, folder: Path, target: Target, cases: Iterator[Case]
) -> Iterator[tuple[Case, Answer]]:
    dialogue = Dialogue(folder)
    while block := list(islice(cases, _CASES_A_TRIAL)):
        prompts = [case_prompt(case, dialogue, dialogue.context) for case in block]
        asked = [(str(c.prompt), p.max_tokens) for c, p in zip(block, prompts, strict=True)]
        said, _ = compiler.run(folder, target, Trial(asked, [prompts[0].tokens[:1]]))
        for case, prompt, whole in zip(block, prompts, said, strict=True):
            content = (
                ReasoningParser(dialogue.tokenizer, prompt.tokens).add(whole, last=True).content
            )
            yield case, Answer(content=content, cut_off=bool(whole.strip()) and not content)
