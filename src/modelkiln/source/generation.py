"""The sampling that a version's requests get by default: the task's, over the model's own."""

from dataclasses import dataclass
from typing import Any

from modelkiln._util import text
from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling, unapplied
from modelkiln.source.base import Source

_FILE = "generation_config.json"
_TOP_K = Sampling(top_k=50)
"""transformers' default top_k, which it leaves out of the files that it saves."""
_IN_MLC = {"do_sample", "temperature", "top_p", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class Generation:
    sampling: Sampling
    stop_strings: list[str]
    unapplied: list[str]
    """The model's keys that choose tokens in a way that no engine here has."""

    @property
    def config(self) -> dict[str, Any]:
        """The sampling keys of mlc-chat-config.json, where greedy is temperature 0."""
        greedy = {"temperature": 0.0} if self.sampling.do_sample is False else {}
        return self.sampling.given() | greedy

    @property
    def warning(self) -> str | None:
        if not self.unapplied:
            return None
        return (
            f"The model's generation config has {text.some(self.unapplied)}, which neither "
            '`kiln serve` nor MLC\'s engine applies. Give the task a "sampling" to go without.'
        )

    @property
    def note(self) -> str | None:
        neutral = {"top_k": 0, "repetition_penalty": 1}
        given = self.sampling.given().items()
        if lacking := [k for k, value in given if k not in _IN_MLC and value != neutral.get(k)]:
            return f"MLC's engine does not apply {text.some(lacking)}, which `kiln serve` does."
        return None


def read_generation(source: Source, task: Sampling | None, rows: int) -> Generation:
    """A task's sampling over that of generation_config.json, or without one, of config.json."""
    name = _FILE if _FILE in source.files else "config.json"
    config, where = source.read_json(name), f"{name} of {source.label}"
    replaced = task.given() if task else {}
    own = Sampling.read({k: v for k, v in config.items() if k not in replaced}, where)
    if own.do_sample:
        own = own.over(_TOP_K)
    sampling = task.over(own) if task else own
    _require_tokens(sampling, rows)
    stops = config.get("stop_strings") or []
    stops = [stops] if isinstance(stops, str) else stops
    if not (isinstance(stops, list) and all(isinstance(stop, str) for stop in stops)):
        raise InputError(f"{where}: stop_strings must be a list of strings. Correct it.")
    return Generation(sampling, stops, [] if task else unapplied(config))


def _require_tokens(sampling: Sampling, rows: int) -> None:
    named = {
        "suppress_tokens": sampling.suppress_tokens or [],
        "begin_suppress_tokens": sampling.begin_suppress_tokens or [],
        "bad_words_ids": [token for run in sampling.bad_words_ids or [] for token in run],
        "sequence_bias": [token for run, _ in sampling.sequence_bias or [] for token in run],
    }
    for key, tokens in named.items():
        if max(tokens, default=0) >= rows:
            raise InputError(
                f"{key} has the token {max(tokens)}, and the model's ids are below {rows}. "
                f'Set {key} in the task\'s "sampling".'
            )
