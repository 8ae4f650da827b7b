"""A version as a CycloneDX 1.6 machine-learning bill of materials."""

import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from modelkiln.manifest.names import HUB_PREFIX
from modelkiln.store.records import Entry, File

Json = dict[str, Any]
_SPDX = """
    AFL-3.0 AGPL-3.0 Apache-2.0 Artistic-2.0 BSD-2-Clause BSD-3-Clause BSD-3-Clause-Clear BSL-1.0
    CC-BY-2.0 CC-BY-3.0 CC-BY-4.0 CC-BY-NC-2.0 CC-BY-NC-3.0 CC-BY-NC-4.0 CC-BY-NC-ND-4.0
    CC-BY-NC-SA-4.0 CC-BY-ND-4.0 CC-BY-SA-3.0 CC-BY-SA-4.0 CC0-1.0 ECL-2.0 EPL-1.0 EPL-2.0 EUPL-1.2
    GPL-2.0 GPL-3.0 ISC LGPL-2.1 LGPL-3.0 MIT MPL-2.0 OSL-3.0 Unlicense WTFPL Zlib
""".split()
"""The SPDX identifiers that the Hub has tags for, which are these in lower case."""


def _given(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}


def _properties(values: dict[str, object]) -> list[Json]:
    known = {name: value for name, value in values.items() if value is not None}
    return [{"name": f"modelkiln:{name}", "value": str(value)} for name, value in known.items()]


def _licenses(words: str | None) -> list[Json]:
    if not words:
        return []
    spdx = next((name for name in _SPDX if name.casefold() == words.casefold()), None)
    return [{"license": {"id": spdx} if spdx else {"name": words}}]


def _sha256(content: str) -> list[Json]:
    return [{"alg": "SHA-256", "content": content}]


def _model(role: str, place: str, commit: str | None, licence: str | None) -> Json:
    """A model or an adapter that went into the version."""
    name = place.removeprefix(HUB_PREFIX)
    on_hub = name != place and commit
    return {"bom-ref": role} | _given(
        type="machine-learning-model",
        name=name,
        version=commit,
        purl=on_hub and f"pkg:huggingface/{quote(name)}@{commit}",
        licenses=_licenses(licence),
        properties=_properties({"role": role}),
    )


def _sources(entry: Entry) -> Iterator[Json]:
    source = entry.source
    if source.adapter:
        yield _model(
            "source", source.base_model or source.model, source.base_commit, source.base_license
        )
        yield _model("adapter", source.adapter, source.adapter_commit, source.adapter_license)
    else:
        # The weights of a task with gen_config_only are from an earlier commit than its config.
        yield _model("source", source.model, entry.weights.commit, source.license)
    if entry.draft:
        draft = entry.draft.source
        yield _model("draft", draft.model, draft.commit, draft.license)
    for name, adapter in entry.adapters.items():
        yield _model(f"adapter {name}", adapter.source, adapter.commit, adapter.license)


def _data(entry: Entry) -> Iterator[Json]:
    quality = entry.checks.figures
    texts = {
        "calibration text": entry.weights.calibration_sha256,
        "evaluation text": quality.text_sha256 if quality else None,
    }
    for name, sha256 in texts.items():
        if sha256:
            yield {"bom-ref": name, "type": "data", "name": name, "hashes": _sha256(sha256)}
    if entry.cases:
        yield {"bom-ref": "cases", "type": "data", "name": "cases", "version": entry.cases.digest}


def _file(entry: Entry, file: File) -> Json:
    facts: dict[str, object] = {"size": file.size}
    for library in entry.libraries:
        if library.path == file.path:
            facts |= library.model_dump(include={"target", "compiler", "builder", "not_run"})
            facts["runtime"] = library.runtime
    return {
        "bom-ref": f"file:{file.path}",
        "type": "library" if "target" in facts else "file",
        "name": file.path,
        "hashes": _sha256(file.sha256),
        "properties": _properties(facts),
    }


def _metrics(entry: Entry) -> Iterator[Json]:
    def metric(kind: str, value: float, of: str) -> Json:
        return {"type": kind, "value": f"{value:.6g}", "slice": of}

    for key, value in entry.checks.parity.figures.items() if entry.checks.parity else ():
        yield metric(f"{key}, against the source", value, "evaluation text")
    if entry.checks.image_kl is not None:
        yield metric("KL divergence from the source", entry.checks.image_kl, "a photograph")
    if quality := entry.checks.measured:
        yield metric("KL divergence from the source", quality.kl, "evaluation text")
        yield metric("perplexity", quality.perplexity, "evaluation text")
        yield metric("perplexity of the source", quality.source_perplexity, "evaluation text")
        yield metric("top-1 agreement with the source", quality.top1, "evaluation text")
    for name, adapter in entry.adapters.items():
        if adapter.quality:
            yield metric("KL divergence from PEFT's model", adapter.quality.kl, f"adapter {name}")
    for run in entry.checks.runs:
        if run.kl is not None:
            yield metric("KL divergence of a library from its weights", run.kl, run.target)
    if counts := entry.cases:
        low, high = counts.interval
        bounds = {"confidenceInterval": {"lowerBound": f"{low:.6g}", "upperBound": f"{high:.6g}"}}
        yield metric("pass rate", counts.passed / counts.total, "cases") | bounds
        if counts.source_passed is not None:
            yield metric("pass rate of the source", counts.source_passed / counts.total, "cases")


def _subject(entry: Entry, sources: list[Json], data: list[Json]) -> Json:
    parameters = _given(
        task="text-generation",
        architectureFamily=entry.source.model_type,
        datasets=[{"ref": each["bom-ref"]} for each in data],
    )
    facts: dict[str, object] = {
        "quantization": entry.quantization,
        "weights": entry.weights,
        "conv_template": entry.conv_template,
        **entry.limits,
        "base_model": entry.source.base_model,
        "source_commit": entry.source.commit,
        "manifest": entry.manifest,
        "manifest_commit": entry.manifest_commit,
        "cases": entry.cases.total if entry.cases else None,
        **{f"ran:{run.target}": run.device for run in entry.checks.runs},
    }
    limitations = [*filter(None, [entry.degraded]), *entry.warnings, *entry.notes]
    return {"bom-ref": "version"} | _given(
        type="machine-learning-model",
        name=entry.name,
        version=entry.version,
        licenses=_licenses(entry.source.license),
        pedigree={"ancestors": [_given(**{**each, "bom-ref": None}) for each in sources]},
        components=[_file(entry, file) for file in entry.files],
        modelCard=_given(
            modelParameters=parameters,
            quantitativeAnalysis=_given(performanceMetrics=list(_metrics(entry))),
            considerations=_given(technicalLimitations=limitations),
        ),
        properties=_properties(facts),
    )


def bom(entry: Entry) -> Json:
    """The same entry always gives the same document, so it can be signed or compared."""
    sources, data = list(_sources(entry)), list(_data(entry))
    identity = f"{entry.prefix}{entry.cases.digest if entry.cases else ''}"
    tools = [{"type": "application", "name": n, "version": v} for n, v in entry.tools.items()]
    return {
        "$schema": "http://cyclonedx.org/schema/bom-1.6.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, identity).urn,
        "version": 1,
        "metadata": {
            "timestamp": entry.built_at.isoformat(),
            "tools": {"components": tools},
            "component": _subject(entry, sources, data),
        },
        "components": [*sources, *data],
        "dependencies": [
            {"ref": "version", "dependsOn": [each["bom-ref"] for each in (*sources, *data)]}
        ],
    }
