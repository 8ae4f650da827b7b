"""Converting or compiling outside any build. What was there stays until its successor is whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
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
from modelkiln.backends.refusals import compiler_for
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.manifest.names import CALIBRATED_QUANTIZATIONS
from modelkiln.pipeline.model import design_of
from modelkiln.pipeline.plan import calibration_policy
from modelkiln.quantization import Method
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.runtime.shards import weight_files
from modelkiln.settings import Settings
from modelkiln.source import Source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import BASIS_FILE, ChangeOfBasis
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
) -> list[Path]:
    """Write a model's weights in the folder `output`, and return their files."""
    converter = choose_converter(source, quantization, settings)
    method = _method(converter, text_file, calibrate=calibrate)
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


def compile_library(
    source: Source,
    quantization: str,
    overrides: dict[str, int],
    target: Target,
    output: Path,
    settings: Settings,
) -> None:
    """Compile the library `output` from a model's config, and its tokenizer if it has one."""
    config = source.config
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
    chat_config = ChatConfig(source, quantization, design, overrides, settings)
    with _scratch_in(output.parent) as folder:
        text.write_json(folder / CHAT_CONFIG, chat_config.for_compiling(active))
        made = folder / target.library
        compiler.compile(CompileInput(design, folder / CHAT_CONFIG, overrides), target, made)
        os.replace(made, output)
