"""Plans the running of a task's cases, and refuses those that its model cannot be asked."""

from copy import copy

from modelkiln.errors import InputError
from modelkiln.pipeline.build_plan import CasesPlan, Stage
from modelkiln.pipeline.plan import resources
from modelkiln.pipeline.plan.resolved import ResolvedBuild
from modelkiln.runtime.case_prompt import require_askable
from modelkiln.runtime.chat.prompter import Prompter
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.store.case_keys import handover_key

_MOST_NAMES = 4


def plan_cases(build: ResolvedBuild, first: Stage) -> CasesPlan | None:
    """The plan for a build's cases. The `first` stage gets room for them, if it runs them."""
    if not (gate := build.case_gate):
        return None
    model, served = build.model, build.served
    longest = require_askable(build.cases, _format(build), model.context)
    if not model.design and (rich := next((c for c in build.cases if not c.is_plain), None)):
        raise InputError(
            f"{rich.where}: only mlc-llm runs this model, and it is asked only cases that have a "
            "prompt, with no messages, tools or response_format. Remove the case."
        )
    if not first.extends:
        memory = resources.memory_for_cases(model, longest, served, with_source=gate.with_source)
        first.memory_bytes = max(first.memory_bytes, memory)
        first.disk_bytes = max(first.disk_bytes, resources.disk_for_cases(model, served))
    return CasesPlan(
        gate=gate,
        copies={} if build.context.options.dry_run else _hand_over(build),
        served=served.version if served else None,
        answers_of=[] if build.context.options.force else _names_of_the_source(build),
    )


def _hand_over(build: ResolvedBuild) -> dict[str, str]:
    """Copy the files into the store, since a pod may see neither Airflow's disk nor its buckets."""
    store, copies = build.context.store, {}
    for part in build.cases.parts:
        if part.path:
            store.upload(part.path, key := handover_key(part.digest))
            copies[part.origin] = f"{store.address}/{key}"
    return copies


def _names_of_the_source(build: ResolvedBuild) -> list[str]:
    """This name, and others with cases that were built from its source, as in other formats."""
    entries, commit = build.context.index.entries(), build.source.commit
    others = (entry.name for entry in entries if entry.cases and entry.source.commit == commit)
    return list(dict.fromkeys([build.spec.name, *others]))[:_MOST_NAMES]


def _format(build: ResolvedBuild) -> Prompter | InputFormat:
    """What will turn the cases into tokens."""
    if (model := build.model).pooling:
        return model.input_format
    prompter = copy(model.prompter)
    prompter.adapters = {
        name: own.prompter(model.vocabulary) if (own := each.own_prompt(model)) else model.prompter
        for name, each in build.adapters.items()
        if each.spec.cases
    }
    return prompter
