"""Loads a verified folder into a model runner, and self-tests it there."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from modelkiln.runtime import selftest
from modelkiln.runtime.chat.chat_config import is_pooled
from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.engine.runner import ModelRunner, Runner
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.folder import Checked, load_errors_explained, start_encoder
from modelkiln.runtime.pooling import probe
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.pooling.scheduler import PoolingEngine
from modelkiln.runtime.serve.options import Options
from modelkiln.runtime.serve.pooling import ServedEncoder
from modelkiln.runtime.serve.protocol import ServedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    served: ServedModel | ServedEncoder
    engine: Engine | PoolingEngine
    runner: Runner
    tested_speed: float | None
    """The tokens a second in the self-test. None if there was none."""


def _start_runner(folder: Path, checked: Checked, options: Options, capacity: int) -> ModelRunner:
    with load_errors_explained(checked.target):
        return ModelRunner(
            folder,
            folder / checked.target.library,
            timeout=options.load_timeout,
            threads=options.threads,
            gpu=bool(checked.target.sm),
            capacity=capacity,
            sequences=options.batch,
            draft=options.speculation and checked.has_draft,
            adapters=checked.adapters,
        )


def load(folder: Path, checked: Checked, options: Options, *, test: bool) -> Loaded:
    """Load a folder. If that or the `test` fails, no process is left holding its memory."""
    if is_pooled(folder):
        return _load_pooled(folder, checked, options, test=test)
    record, dialogue, speed = checked.record, Dialogue(folder, checked.adapters), None
    start = partial(_start_runner, folder, checked, options)
    if test and not selftest.can_test(record):
        log.warning("%s is not self-tested, since its build recorded nothing.", record.version)
        test = False
    capacity = max(options.cache_tokens, selftest.CAPACITY if test else 0)
    runner = start(capacity)
    try:
        if test:
            selftest.require_as_built(runner, dialogue, folder, checked)
            speed = round(selftest.speeds(runner)[1], 1)
    except BaseException:
        runner.close()
        raise
    if capacity != options.cache_tokens:  # the test needed a larger KV cache than is served
        runner.close()
        runner = start(options.cache_tokens)
    context = runner.max_model_len
    _announce(checked, context)
    return Loaded(
        ServedModel(record.name, record.version, dialogue, context, runner.vocab_size),
        Engine(
            runner,
            dialogue.stop_ids,
            prefix_caching=options.prefix_cache,
            speculation=options.speculation,
        ),
        runner,
        speed,
    )


def _load_pooled(folder: Path, checked: Checked, options: Options, *, test: bool) -> Loaded:
    (record, target), form, speed = checked, InputFormat.of_folder(folder), None
    runner = start_encoder(folder, target, form, options.threads, options.load_timeout)
    try:
        if test:
            probe.require_as_recorded(runner, form, folder, target)
            speed = round(probe.speed(runner, form), 1)
    except BaseException:
        runner.close()
        raise
    _announce(checked, form.context)
    dimensions = runner.metadata["hidden_size"] * len(form.pooling.modes)
    served = ServedEncoder(record.name, record.version, form, dimensions)
    return Loaded(served, PoolingEngine(runner), runner, speed)


def _announce(checked: Checked, context: int) -> None:
    record, message = checked.record, "Serving %s %s on %s, with a context of %d tokens."
    log.info(message, record.name, record.version, checked.target, context)
