"""A PEFT LoRA, merged into a checkpoint's tensors as their rows are read."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from modelkiln._util import text
from modelkiln._util.tensors import FLOATS, Array, Tensor
from modelkiln.errors import InputError
from modelkiln.source.tensor_names import HEAD, bare, by_bare_name

PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|wte)\.")
_NOT_MERGEABLE = """
    alora_invocation_tokens arrow_config kasa_config layer_replication lora_bias target_parameters
    trainable_token_indices use_bdlora use_qalora
""".split()
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga|astra", re.IGNORECASE)
_ADVICE = "Merge it with PEFT's merge_and_unload(), and give the result as the model."


class LoraConfig(BaseModel):
    """PEFT's adapter_config.json."""

    model_config = ConfigDict(allow_inf_nan=False)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, raw: Mapping[str, Any], label: str) -> "LoraConfig":
        odd = [key for key in _NOT_MERGEABLE if raw.get(key)]
        if _CHANGES_THE_BASE.match(str(raw.get("init_lora_weights"))):
            odd.append(f"init_lora_weights {raw['init_lora_weights']}")
        if odd:
            raise InputError(f"The adapter {label} has {odd[0]}, which is no plain LoRA. {_ADVICE}")
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"adapter_config.json of {label} is not that of a LoRA ({first['loc'][0]}: "
                f"{first['msg']}). {_ADVICE}"
            ) from None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def own(patterns: Mapping[re.Pattern[str], Any] | None, usual: float) -> Any:
            for pattern, value in (patterns or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module):
                    return value
            return usual

        rank, alpha = own(self.rank_pattern, self.r), own(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def unties(self, names: Iterable[str]) -> bool:
        """Whether an adapter with these tensors trained a tied embedding and head apart."""
        tables = [name for name in map(bare, names) if _EMBEDDING.match(name) or "lm_head." in name]
        saved = [bare(f"{module}.") for module in self.modules_to_save or []]
        apart = any(PART.fullmatch(name) or name.startswith(tuple(saved)) for name in tables)
        return apart and not self.ensure_weight_tying


@dataclass(frozen=True)
class MergedTensor:
    """base + scale * left @ right, as (outputs, inputs) or, for an embedding, (tokens, values)."""

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float
    lengths: Tensor | None = None
    """DoRA's magnitude vector: the length of each row."""
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def transposed(self) -> "MergedTensor":
        """The same tensor, since a Conv1D was transposed before it was merged."""
        return self

    def rows(self, start: int, stop: int) -> Array:
        def floats(tensor: Tensor, first: int = start, last: int = stop) -> Array:
            return tensor.rows(first, last).astype(np.float32)

        values = floats(self.left) @ floats(self.right, 0, self.right.shape[0])
        values *= self.scale
        values += floats(self.base)
        if self.lengths:
            values *= floats(self.lengths).reshape(-1, 1) / np.linalg.norm(values, axis=1)[:, None]
        return values

    bits_of_rows = rows


def embedding_name(names: Iterable[str]) -> str | None:
    """The bare name of the embedding's weight, if it is among these."""
    is_embedding = re.compile(f"{_EMBEDDING.pattern}weight").fullmatch
    return next(filter(is_embedding, map(replaced_name, names)), None)


def replaced_name(name: str) -> str:
    """The bare name of the base's tensor that one of the adapter's would replace."""
    return re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", bare(name))


def merged(
    base: Mapping[str, Tensor],
    adapter: Mapping[str, Tensor],
    config: LoraConfig,
    *,
    tied: bool,
    conv1d: bool,
) -> dict[str, Tensor]:
    """The base's tensors with the adapter merged in, by bare name. `tied` describes the base."""
    tensors = {name: base[saved] for name, saved in by_bare_name(base).items()}
    embedding = embedding_name(tensors) or HEAD
    stays_tied = tied and not config.unties(adapter)
    if tied and not stays_tied:
        tensors.setdefault(HEAD, tensors[embedding])
    modules: dict[str, dict[str, Tensor]] = {}
    strangers, replaced = [], set()
    for name, tensor in adapter.items():
        if ".original_module." in name:
            continue  # the untrained twin of a table in modules_to_save, which PEFT never runs
        part = PART.fullmatch(name)
        target = f"{bare(part[1])}.weight" if part else replaced_name(name)
        if stays_tied and target == HEAD:
            if embedding_name(adapter) or part:
                continue  # the embedding's own tensors say the same
            target = embedding
        if target not in tensors:
            strangers.append(name)
        elif part:
            modules.setdefault(part[1], {})[part[2]] = tensor
        else:
            tensors[target] = tensor
            replaced.add(target)
    if strangers or not (modules or replaced):
        raise InputError(
            f"The base model has no place for the adapter's {text.some(strangers) or 'file'}. "
            "Check that the adapter was trained on this model."
        )
    for module, parts in modules.items():
        target = f"{bare(module)}.weight"
        turned = conv1d and target.startswith("h.")
        whole = tensors[target].transposed() if turned else tensors[target]
        tensors[target] = _merge(whole, module, parts, config)
        replaced.add(target)
    if stays_tied and embedding != HEAD and embedding in replaced:
        tensors.pop(HEAD, None)  # the base's copy of what was its embedding
    return tensors


def _merge(base: Tensor, module: str, parts: dict[str, Tensor], config: LoraConfig) -> MergedTensor:
    rank, scale = config.rank_and_scale(module.removeprefix("base_model.model."))
    is_table = bool(_EMBEDDING.match(f"{bare(module)}."))
    outputs, inputs = (*base.shape, 0)[:2][:: -1 if is_table else 1]
    expected: dict[str, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
    expected |= {"magnitude_vector": (outputs,)} if config.use_dora else {}
    found = {name: tensor.shape for name, tensor in parts.items()}
    if found != expected or any(t.dtype not in FLOATS for t in (base, *parts.values())):
        raise InputError(
            f"The adapter's tensors for {bare(module)} are {found}, and its config and the base "
            f"model call for floats of {expected}. Check that it was trained on this model."
        )
    made = MergedTensor(base, parts["B"], parts["A"], scale, parts.get("magnitude_vector"))
    if not is_table:
        return made
    if config.use_dora:
        raise InputError(f"The adapter has DoRA on the embedding, which cannot stream. {_ADVICE}")
    return replace(made, left=parts["A"].transposed(), right=parts["B"].transposed())
