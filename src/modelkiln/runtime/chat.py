"""Answers one question with a delivered folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modelkiln._util.gpu import find_gpu
from modelkiln.client.verify import read_receipt
from modelkiln.errors import InputError
from modelkiln.runtime.dialogue import Dialogue
from modelkiln.runtime.loading import load_cuda_runtime, obstacle
from modelkiln.targets import Target


def _choose(folder: Path, wanted: str | None) -> Target:
    foreign = {}
    with suppress(InputError):  # a folder put together by hand has no record
        foreign = {
            lib.target: lib.runtime
            for lib in read_receipt(folder).libraries
            if lib.compiler != "tvm"
        }
    gpu, reasons = find_gpu(), {}
    for path in sorted(folder.glob(f"{wanted or '*'}.so")):
        with suppress(ValueError):
            target = Target.parse(path.stem)
            needs = (
                f"it needs {foreign[path.stem]}; use `mlc_llm chat`"
                if path.stem in foreign
                else None
            )
            reasons[target] = needs or obstacle(target, gpu)
    fitting = [target for target, reason in reasons.items() if not reason]
    if not fitting:
        listing = "".join(f" {target}: {reason}." for target, reason in reasons.items())
        raise InputError(
            f"{folder} has no library that runs here.{listing} Pull one with --target, or make "
            "one with `kiln compile`."
        )
    return max(fitting, key=lambda target: target.sm or 0)


def reply(
    folder: Path,
    question: str,
    wanted: str | None,
    limit: int,
    temperature: float,
    seed: int | None,
    threads: int,
) -> Iterator[str]:
    dialogue, target = Dialogue(folder), _choose(folder, wanted)
    prompt = dialogue.prompt(question)
    if not 0 < len(prompt) < dialogue.context:
        raise InputError(
            f"The prompt has {len(prompt)} tokens, and this model takes 1 to "
            f"{dialogue.context - 1}. Change its length."
        )
    if target.sm:
        load_cuda_runtime()
    from modelkiln.runtime.model import Model

    model = Model(
        folder,
        folder / target.library,
        threads=threads,
        gpu=bool(target.sm),
        capacity=len(prompt) + limit,
    )
    return dialogue.answer(model.generate(prompt, limit, dialogue.stop_ids, temperature, seed))
