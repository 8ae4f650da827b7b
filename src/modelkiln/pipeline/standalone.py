"""Converting or compiling outside any build. What was there stays until its successor is whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln import families
from modelkiln._util import text
from modelkiln.backends.base import CompileInput, Converter
from modelkiln.backends.chat_config import ChatConfig
from modelkiln.backends.choose import (
    choose_compiler,
    choose_converter,
    claiming_converter,
    local_toolchain,
)
from modelkiln.backends.memory import Extras
from modelkiln.backends.refusals import compiler_for
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import CALIBRATED_QUANTIZATIONS, MIX
from modelkiln.pipeline.model import design_of
from modelkiln.pipeline.plan import calibration_policy
from modelkiln.pipeline.plan.budget import budget_of
from modelkiln.pipeline.plan.offline import require_can_mix
from modelkiln.quantization import Method
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.runtime.shards import read_shards, weight_files
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import BASIS_FILE, ChangeOfBasis
from modelkiln.weights.design import Design
from modelkiln.weights.packing import stored_bits
from modelkiln.weights.tower import convert_tower


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kiln-", dir=folder) as scratch:
        yield Path(scratch).absolute()


def _spec(converter: Converter, **keys: Any) -> BuildSpec:
    """What a task with only these keys would ask for."""
    names = dict.fromkeys(("name", "model_id", "model"), converter.source.label)
    return BuildSpec(**names, quantization=converter.quantization, **keys)


def _method(converter: Converter, text_file: Path | None, *, calibrate: bool) -> Method:
    """The method that the planner gives a task with this `calibrate`, if time is no limit."""
    spec = _spec(converter, calibrate=calibrate, calibration_text=text_file)
    builder = calibration_policy.Builder.unlimited(converter.settings)
    method = calibration_policy.choose(spec, converter, builder).method
    if calibrate and not method.effort:
        raise InputError(
            f"Calibration is for {', '.join(CALIBRATED_QUANTIZATIONS)}, in the families that "
            "modelkiln converts itself."
        )
    return method


def convert(
    source: Source,
    quantization: str,
    output: Path,
    settings: Settings,
    *,
    calibrate: bool = False,
    text_file: Path | None = None,
    max_size: int | None = None,
) -> list[Path]:
    """Write a model's weights in the folder `output`, and return their files."""
    require_can_mix(quantization, source.config)
    converter = choose_converter(source, quantization, settings)
    if quantization == MIX and (design := converter.design({}, None)):
        converter.budget = budget_of(_spec(converter, max_size=max_size), design, Extras())
    elif max_size:
        raise InputError(f"--max-size applies only to {MIX}. Choose that, or remove it.")
    method = _method(converter, text_file, calibrate=calibrate or quantization == MIX)
    converter.require_here(output)
    with _scratch_in(output) as fresh:
        with source.steady():
            converter.convert(method, fresh, lambda _: None)
            if families.describe_tower(source.config, None):
                design = design_of(_spec(converter), converter, None)
                basis = ChangeOfBasis.load(fresh) if method.effort else ChangeOfBasis()
                assert design
                convert_tower(design, source.tensors(), basis, fresh, settings.cache)
        (fresh / BASIS_FILE).unlink(missing_ok=True)  # only a build has adapters
        for old in weight_files(output):
            old.unlink()
        shards_first = sorted(fresh.iterdir(), key=lambda path: path.suffix)
        return [path.rename(output / path.name) for path in shards_first]


def _for_weights(design: Design, folder: Path | None) -> Design:
    """The design with the widths of the weights in a folder, which must be this model's."""
    if not (folder and weight_files(folder)):
        raise InputError(
            f"A library of {MIX} is made for the widths of its weights. Give --weights the folder "
            "that `kiln convert` wrote them to."
        )
    shards = read_shards(folder)
    if design.quantization == MIX:
        design = replace(design, bits=stored_bits(shards, design.transformer.params()))
    if any(t.name not in shards or tuple(shards[t.name].shape) != t.shape for t in design.stored):
        raise InputError(
            f"{folder} does not have this model's weights in {design.quantization}. Convert it."
        )
    return design


def compile_library(
    source: Source,
    quantization: str,
    overrides: dict[str, int],
    target: Target,
    output: Path,
    settings: Settings,
    weights: Path | None = None,
) -> None:
    """Compile the library `output` from a model's config, and its tokenizer if it has one.

    One of q4f16_mix also needs the folder of its `weights`.
    """
    config = source.config
    require_can_mix(quantization, config)
    converter, toolchain = (
        claiming_converter(source, quantization, settings),
        local_toolchain(settings),
    )
    spec = _spec(converter, overrides=overrides)
    name = compiler_for(spec, config, toolchain.default_compiler, target)
    compiler = choose_compiler(target, name, toolchain, settings)
    compiler.require_model(config, quantization, overrides, target)
    rows = families.embedding_rows(config)
    active = read_vocabulary(source, rows).active_size if source.has_tokenizer else None
    design = design_of(spec, converter, active or rows)
    if design and (weights or quantization == MIX):
        design = _for_weights(design, weights)
    chat_config = ChatConfig(source, quantization, design, overrides, settings)
    with _scratch_in(output.parent) as folder:
        text.write_json(folder / CHAT_CONFIG, chat_config.for_compiling(active))
        made = folder / target.library
        compiler.compile(CompileInput(design, folder / CHAT_CONFIG, overrides), target, made)
        os.replace(made, output)
