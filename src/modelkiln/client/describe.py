"""A version in the words of whoever must decide about it, alone or beside another."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from modelkiln._util import text
from modelkiln.store.base import Store
from modelkiln.store.case_records import pass_rate_in_words
from modelkiln.store.records import Entry, Library, Version, Weights, tools_in_words
from modelkiln.targets import adapter_settings_file

Facts = dict[str, dict[str, str]]
"""A version's description, by section and then by label."""

_CHAT_CONFIG = "mlc-chat-config.json"
_TEMPLATE = {
    "system_message": "System message",
    "system_template": "System template",
    "roles": "Roles",
    "role_templates": "Role templates",
    "seps": "Separators",
    "role_content_sep": "After a role",
    "role_empty_sep": "Before the answer",
    "system_prefix_token_ids": "First tokens",
    "add_role_after_system_message": "Role after the system message",
    "stop_str": "Stop strings",
    "stop_token_ids": "Stop tokens",
}
_SAMPLING = ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_LIMITS = {"context_window_size": "Context", "prefill_chunk_size": "Prefill chunk"}
_MEMORY = {
    "weights": "Weights in memory",
    "kv_cache": "KV cache",
    "workspace": "Workspace",
    "draft": "Draft model in memory",
    "adapters": "Adapters in memory",
    "vision": "Image tower in memory",
}
_BARS = "·▁▂▃▄▅▆▇█"
"""A bar for each number of bits, that many eighths high."""
_PIECE = re.compile(r"\w+|\s+|.")
_MOST_PIECES = 2000
"""The longest text that is compared word by word, which takes the square of its length."""


def shown_answer(answer: str) -> str:
    return answer.strip() or "(an empty answer)"


def _read_json(store: Store, version: Version, name: str) -> dict[str, Any] | str:
    """One of a version's files, or else why what it says is unknown."""
    found = store.find(version.prefix + name)
    if not found or not version.has_file(name, found.data):
        return f"unknown: its {name} is {'damaged' if found else 'gone'}"
    return dict(json.loads(found.data))


def _template(store: Store, version: Version) -> Iterator[tuple[str, object]]:
    """The prompt format's facts, from the chat config in the version's folder."""
    if version.task == "chat":
        yield "Name", version.conv_template
        yield "Tools", tools_in_words(version.tool_calls)
    if isinstance(config := _read_json(store, version, _CHAT_CONFIG), str):
        yield "Details", config
        return
    if pooling := config.get("pooling"):
        yield (
            "Pooling",
            " and ".join(pooling["modes"]) + (", normalized" if pooling["normalize"] else ""),
        )
        yield from ((f"Prompt {name}", prompt) for name, prompt in pooling["prompts"].items())
        return
    for key, label in _TEMPLATE.items():
        value = config.get("conv_template", {}).get(key)
        plain = value is None or key == "system_message"
        yield label, value if plain else json.dumps(value, ensure_ascii=False)
    yield "Sampling", ", ".join(f"{key} {config[key]}" for key in _SAMPLING if key in config)


def _bits(weights: Weights) -> Iterator[tuple[str, object]]:
    yield "Budget", weights.budget and text.size(weights.budget)
    yield from ((f"Bits of {role}", width) for role, width in weights.outer_bits.items())
    if rows := weights.bits_by_layer:
        widths = sorted({width for own in rows.values() for width in own} - {0})
        legend, left = ", ".join(f"{_BARS[w]} {w}" for w in widths), max(map(len, rows))
        lines = (f"{role:{left}} {''.join(_BARS[w] for w in own)}" for role, own in rows.items())
        yield "Bits by layer", "\n".join([legend, *lines])


def _draft(version: Version) -> Iterator[tuple[str, object]]:
    if draft := version.draft:
        yield "Model", draft.source.model
        yield "Commit", draft.source.commit
        yield "Licence", draft.source.license or "not stated"
        yield "Weights", f"{draft.quantization}, {draft.weights}"


def _adapter(store: Store, version: Version, name: str) -> Iterator[tuple[str, object]]:
    adapter, own = version.adapters[name], _read_json(store, version, adapter_settings_file(name))
    yield "Source", adapter.source
    yield "Commit", adapter.commit
    yield "Licence", adapter.license or "not stated"
    yield "Rank", adapter.rank
    yield "Files", text.size(sum(file.size for file in version.files_of(name)))
    if isinstance(own, str):
        yield "System message", own
    else:
        yield "System message", own["chat_config"].get("conv_template", {}).get("system_message")
    yield "KL from PEFT's model", f"{adapter.quality.kl:.3f}" if adapter.quality else "not measured"
    if isinstance(version, Entry) and version.cases:
        yield "Cases passed", version.cases.adapters.get(name)
    for run in adapter.runs:
        yield f"{run.prompt} ({run.target})", shown_answer(run.answer)


def _quality(version: Version) -> Iterator[tuple[str, object]]:
    quality = version.checks.measured
    if version.task == "chat":
        yield "KL from the source", f"{quality.kl:.3f}" if quality else "not measured"
    else:
        yield "Against the source", version.checks.parity or "not measured"
    if version.checks.image_kl is not None:
        yield "KL after a photograph", f"{version.checks.image_kl:.4f}"
    if isinstance(version, Entry) and version.drift:
        yield "Vectors", f"It {version.drift}"
    if quality:
        yield "Perplexity", f"{quality.perplexity:.1f} (source {quality.source_perplexity:.1f})"
        yield "Same top token", f"{quality.top1:.0%}"
        method = f"{quality.text_sha256[:8]}, method {quality.method.revision}"
        if quality.library:
            method += f", by its {quality.library} library"
        yield "Measured on", f"{quality.tokens:,} tokens of {quality.text} ({method})"
    yield "Degraded", version.degraded


def _cases(version: Version) -> Iterator[tuple[str, object]]:
    if not (counts := version.cases if isinstance(version, Entry) else None):
        return
    yield "Passed", counts
    if counts.source_passed is not None:
        yield "The source passes", pass_rate_in_words(counts.source_passed, counts.total)
        yield "Only the source passes", f"{counts.only_source_passed:,}"
    yield "Set of cases", counts.digest[:8]


def _answers(version: Version) -> Iterator[tuple[str, object]]:
    for run in version.checks.runs:
        yield f"{run.prompt} ({run.target})", shown_answer(run.answer)
    prompts = [sample.prompt for sample in version.checks.answers]
    for sample in version.checks.answers:
        limit = f" ({sample.max_tokens} tokens)" if prompts.count(sample.prompt) > 1 else ""
        loops = "[loops] " if sample.loops else ""
        yield sample.prompt + limit, loops + shown_answer(sample.answer)


def _library(library: Library) -> str:
    builder = f" on {library.builder}" if library.builder else ""
    run = f"not run: {library.not_run}" if library.not_run else "run when it was built"
    return f"by {library.compiler}{builder} for {library.runtime}, {run}"


def describe(store: Store, version: Version) -> Facts:
    source, weights = version.source, version.weights
    twice = ", from a quantized source" if weights.quantized_twice else ""
    sections: dict[str, dict[str, object]] = {
        "Source": {
            "Model": source.model,
            "Kind": version.kind,
            "Commit": source.commit,
            "Base model": source.base_model,
            "Base commit": source.base_commit,
            "Adapter": source.adapter,
            "Adapter commit": source.adapter_commit,
            "Licence": source.license or "not stated",
            "Base licence": source.base_license,
            "Adapter licence": source.adapter_license,
            "Manifest commit": version.manifest_commit,
        },
        "Weights": {
            "Quantization": version.quantization,
            "Method": f"{weights}{twice}",
            "Calibration text": weights.calibration_sha256,
            "Key": weights.key,
            **dict(_bits(weights)),
        },
        "Draft model": dict(_draft(version)),
        **{f"Adapter {name}": dict(_adapter(store, version, name)) for name in version.adapters},
        "Template": dict(_template(store, version)),
        "Limits": {
            _LIMITS.get(key, key): value
            for key, value in version.limits.items()
            if key in _LIMITS or value not in (-1, 1)
        }
        | {"Compat hash": version.compat_hash},
        "Size": {"Files": text.size(version.size)}
        | {_MEMORY.get(key, key): text.size(n) for key, n in (version.memory or {}).items()},
        "Libraries": {library.target: _library(library) for library in version.libraries},
        "Quality": dict(_quality(version)),
        "Cases": dict(_cases(version)),
        "Warnings": {"Warnings": "\n".join(version.warnings), "Notes": "\n".join(version.notes)},
        "Answers": dict(_answers(version)),
    }
    return {
        title: {label: str(value) for label, value in facts.items() if value not in (None, "")}
        for title, facts in sections.items()
    }


@dataclass(frozen=True)
class Line:
    label: str
    old: str | None
    new: str | None

    @property
    def differs(self) -> bool:
        return self.old != self.new

    def pieces(self) -> tuple[list[tuple[str, bool]], list[tuple[str, bool]]]:
        """The old and the new text in pieces, each with whether the other text lacks it."""
        old, new = _PIECE.findall(self.old or ""), _PIECE.findall(self.new or "")
        matcher = SequenceMatcher(None, old, new, autojunk=False)
        # Marking the words of two texts that have little in common only makes them hard to read.
        if not self.differs or max(len(old), len(new)) > _MOST_PIECES or matcher.ratio() < 0.6:
            return [(self.old or "", self.differs)], [(self.new or "", self.differs)]
        steps = matcher.get_opcodes()
        return (
            [("".join(old[a:b]), kind != "equal") for kind, a, b, _, _ in steps if a < b],
            [("".join(new[a:b]), kind != "equal") for kind, _, _, a, b in steps if a < b],
        )


def compare(old: Facts, new: Facts) -> dict[str, list[Line]]:
    pairs = {title: (old.get(title, {}), new.get(title, {})) for title in old | new}
    return {
        title: [Line(label, before.get(label), after.get(label)) for label in before | after]
        for title, (before, after) in pairs.items()
        if before or after
    }
