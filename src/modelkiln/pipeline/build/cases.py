"""Runs a task's cases on a committed version, on its source, and on the version that is served."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelkiln._util.machine import scratch_folder
from modelkiln.backends.base import CompileInput, Compiler
from modelkiln.backends.choose import all_compilers, design_compiler
from modelkiln.backends.toolchain import Toolchain
from modelkiln.cases.case_set import CaseSet, TaskCases
from modelkiln.cases.gate import NO_LIBRARY
from modelkiln.cases.known import open_answers
from modelkiln.cases.results import CaseSummary, Graded, Result, read_results, shown_prompt
from modelkiln.cases.schema import Case
from modelkiln.checks.library_answers import answers_of, fastest_library
from modelkiln.checks.source_answers import answer_with_source, source_key
from modelkiln.errors import CheckError, InputError, MissingObjectError
from modelkiln.pipeline.build.adapters import open_adapter
from modelkiln.pipeline.build_plan import BuildPlan, CasesPlan
from modelkiln.pipeline.model import SourceModel
from modelkiln.runtime.case_prompt import case_prompt, open_format, require_askable
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.shards import is_weight_file
from modelkiln.source import Source
from modelkiln.store import Store, builds
from modelkiln.store.case_keys import cases_prefix, results_key, summary_key
from modelkiln.store.records import File, Version
from modelkiln.store.transfer import DamagedObjectError, download_all
from modelkiln.targets import DRAFT, Target, adapter_weights_file
from modelkiln.weights.design import Design

log = logging.getLogger(__name__)
_EARLIER_RESULTS = 3
"""How many of each name's latest results are read for answers to reuse."""
_Format = Dialogue | InputFormat
_LOST = (MissingObjectError, DamagedObjectError)


def check_cases(
    plan: BuildPlan, model: SourceModel, version: Version, store: Store, toolchain: Toolchain
) -> None:
    """Put into the store the results that it lacks, and stop a version that fails the gate."""
    planned = plan.cases
    assert planned
    cases, gate = TaskCases(plan.spec, model.converter.settings, planned.copies), planned.gate
    if cases.digest != gate.digest:
        files = " or ".join(part.origin for part in cases.parts if part.origin)
        raise InputError(f"{files} has changed since the plan. Start a new run.")
    sources: dict[str | None, Source] = {None: model.source}
    if gate.with_source:
        sources |= {name: open_adapter(plan, model, name).merged for name in gate.adapters}
    run = _CaseRun(planned, cases, sources, model, version, store, toolchain)
    gate.require(version, gate.summary(store, version) or run.own_results())
    if planned.served and planned.served != version.version:
        run.ensure_baseline(planned.served)


def inherit_results(store: Store, base: Version, version: Version, digest: str) -> None:
    """Give a version the results of the one that it adds libraries to."""
    for key_of in (results_key, summary_key):  # the summary comes last, since it commits them
        store.copy(*(key_of(each.name, each.version, digest) for each in (base, version)))


@dataclass(frozen=True)
class _CaseRun:
    planned: CasesPlan
    cases: TaskCases
    sources: dict[str | None, Source]
    """The source that answers the base's cases, and that with each adapter which has some."""
    model: SourceModel
    version: Version
    store: Store
    toolchain: Toolchain

    def own_results(self) -> CaseSummary:
        version, model, settings = self.version, self.model, self.model.converter.settings
        with scratch_folder(settings.scratch, version.size) as folder:
            dialogue = self._open(version, folder)
            longest = require_askable(self.cases, dialogue, dialogue.context)
            self._answer(version, folder, longest)
            if not (self.planned.gate.with_source and model.design):
                return self._write(version.version, folder, None)
            for part in self.cases.parts:
                self._ask_source(part, model.design, dialogue, folder, longest)
            return self._write(version.version, folder, dialogue)

    def _ask_source(
        self, cases: CaseSet, design: Design, dialogue: _Format, folder: Path, longest: int
    ) -> None:
        """Add to the folder's shelf the source's answers that it lacks."""
        source, shelf = self.sources[cases.adapter], folder / "known"
        with open_answers(shelf) as known:
            missing = sum(source_key(case, dialogue, source.commit) not in known for case in cases)
        if missing:
            log.info("%s: run %d cases on the source", self.version.name, missing)
            settings = self.model.converter.settings
            answer_with_source(source, design, folder, cases, longest, shelf, settings)

    def ensure_baseline(self, served: str) -> None:
        """Have the served version answer. If it never can, it keeps the answers that it had."""
        name, digest = self.version.name, self.planned.gate.digest
        if builds.read_record(self.store, summary_key(name, served, digest), CaseSummary):
            return
        record = builds.read_provenance(self.store, name, served)
        settings = self.model.converter.settings
        with scratch_folder(settings.scratch, record.size if record else 0) as folder:
            try:
                if record:
                    self._answer(record, folder, self._longest(record, self._open(record, folder)))
            except (*_LOST, CheckError, ConversationError) as error:
                log.warning("%s: the served %s cannot answer the cases. %s", name, served, error)
            self._write(served, folder, None)

    def _cases_of(self, version: Version) -> Iterator[Case]:
        """The cases that a version can be asked. The served one may lack an adapter."""
        return (case for case in self.cases if case.adapter in (None, *version.adapters))

    def _longest(self, version: Version, dialogue: _Format) -> int:
        longest = 0
        for case in self._cases_of(version):
            with suppress(ConversationError):
                longest = max(longest, case_prompt(case, dialogue, dialogue.context).length)
        return longest

    def _open(self, version: Version, folder: Path) -> _Format:
        """Fetch a version's earlier answers, and its files but for weights and libraries."""
        self._recall(version, folder)
        large = {library.path for library in version.libraries}
        large |= set(map(adapter_weights_file, version.adapters))
        small = [f for f in version.files if not (is_weight_file(f.path) or f.path in large)]
        small = [file for file in small if not file.path.startswith(DRAFT)]
        download_all(self.store, version.prefix, small, folder)
        return open_format(folder, version.adapters)

    def _recall(self, version: Version, folder: Path) -> None:
        """Put on the folder's shelf what the version, and any source, have answered before."""
        alike, keys = self._alike(version), []
        for name in self.planned.answers_of:
            found = [
                item for item in self.store.scan(cases_prefix(name)) if item.key.endswith(".jsonl")
            ]
            found.sort(key=lambda item: item.modified, reverse=True)
            for prefix in alike:
                keys += [item.key for item in found if item.key.startswith(prefix)][:1]
            keys += [item.key for item in found[:_EARLIER_RESULTS]]
        wanted = {case.request_key: case.adapter for case in self.cases}
        with open_answers(folder / "known") as known:
            for key in dict.fromkeys(keys):
                same = alike.get(key.rpartition("/")[0] + "/", set())
                with suppress(*_LOST):
                    for result in read_results(self.store, key):
                        if result.request_key not in wanted:
                            continue
                        if result.version and wanted[result.request_key] in same:
                            known.setdefault(result.request_key, result.version.answer)
                        if result.source and result.source_key:
                            known.setdefault(result.source_key, result.source.answer)

    def _alike(self, version: Version) -> dict[str, set[str | None]]:
        """By the prefix of their results, the versions whose answers are also this one's.

        Each has the adapters for which that holds, and None for the base. The served version is
        among them if it has this one's base.
        """
        name, served = version.name, self.planned.served
        others = (
            [builds.read_provenance(self.store, name, served)]
            if served and version.adapters
            else []
        )
        return {
            f"{cases_prefix(name)}{other.version}/": {None}
            | {own for own in version.adapters if other.files_of(own) == version.files_of(own)}
            for other in (version, *others)
            if other and other.base_files == version.base_files
        }

    def _answer(self, version: Version, folder: Path, longest: int) -> None:
        """Add to the folder's shelf the answers of the version's library that it lacks."""
        with open_answers(folder / "known") as known:

            def unanswered() -> Iterator[Case]:
                return (case for case in self._cases_of(version) if case.request_key not in known)

            if not (count := sum(1 for _ in unanswered())):
                return
            target, compiler = self._fetch_library(version, folder)
            adapters = sorted({case.adapter for case in unanswered() if case.adapter})
            files = [file for name in adapters for file in version.files_of(name)]
            download_all(self.store, version.prefix, files, folder)
            log.info("%s: run %d cases on %s, %s", version.name, count, version.version, target)
            for case, answer in answers_of(
                compiler, folder, target, unanswered(), longest, adapters
            ):
                known[case.request_key] = answer

    def _fetch_library(self, version: Version, folder: Path) -> tuple[Target, Compiler]:
        """Fetch the weights, with a library that runs here. If there is none, compile one."""
        design = self.model.with_bits(version.weights.bits).design
        settings = self.model.converter.settings
        compilers = all_compilers(self.toolchain, settings)
        all_plain = all(case.is_plain for case in self.cases)
        files: list[File] = [file for file in version.files if is_weight_file(file.path)]
        if found := fastest_library(version, compilers, all_plain=all_plain):
            target, compiler = found
            files += [file for file in version.files if file.path == target.library]
        elif design and _has_design_of(version, self.version):
            target, compiler = Target(self.toolchain.cpu), design_compiler(self.toolchain, settings)
            inputs = CompileInput(design, folder / CHAT_CONFIG, self.model.spec.effective_overrides)
            compiler.compile(inputs, target, folder / target.library)
        else:
            raise CheckError(NO_LIBRARY)
        download_all(self.store, version.prefix, files, folder)
        return target, compiler

    def _write(self, version: str, folder: Path, source_as: _Format | None) -> CaseSummary:
        """Grade the folder's shelf into the store. `source_as` is how the source was prompted."""
        summary, path = CaseSummary(), folder / "results"
        with open_answers(folder / "known") as known, path.open("w", encoding="utf-8") as lines:
            for case in self.cases:
                key = source_as and source_key(case, source_as, self.sources[case.adapter].commit)
                result = Result(
                    id=case.label,
                    prompt=shown_prompt(case),
                    required=case.required,
                    request_key=case.request_key,
                    version=Graded.of(known.get(case.request_key), case),
                    source_key=key,
                    source=Graded.of(known.get(key), case) if key else None,
                )
                summary.add(result)
                print(result.model_dump_json(), file=lines)
        place = self.version.name, version, self.planned.gate.digest
        self.store.upload(path, results_key(*place))
        self.store.write(summary_key(*place), summary.to_bytes())
        return summary


def _has_design_of(one: Version, other: Version) -> bool:
    """Whether a library that is compiled for `other` computes `one` too."""
    keys = [{library.key for library in version.libraries} for version in (one, other)]
    return one is other or bool(keys[0] & keys[1])
