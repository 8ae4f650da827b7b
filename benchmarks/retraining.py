"""Two real adapters on a calibrated model: delivered, served, retrained and rolled back."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import modelkiln
from benchmarks.fine_tunes import TAUGHT, train
from benchmarks.measure import KILN, process, row, smollm
from modelkiln.store import Store
from modelkiln.store.index import read_index
from support import CPU, kiln, open_store, task, write_manifest
from support.delivery import deliver
from support.serving import serving, text_of
from support.web import Web

_QUESTIONS = list({question: None for answers in TAUGHT.values() for question in answers})


def _answers(folder: Path, models: list[str]) -> dict[tuple[str, str], str]:
    """What each model says to every question. It must say the same alone and among the others."""
    asked = [(model, question) for question in _QUESTIONS for model in models]
    with serving(folder) as client, ThreadPoolExecutor(8) as pool:

        def answer(pair: tuple[str, str]) -> str:
            how = {"messages": [{"role": "user", "content": pair[1]}], "temperature": 0}
            return text_of(client.chat.completions.create(model=pair[0], max_tokens=24, **how))

        if (alone := list(map(answer, asked))) != list(pool.map(answer, asked)):
            raise SystemExit("A mixed batch changed an answer.")
    return dict(zip(asked, alone, strict=True))


def _report_answers(store: Store, name: str, without: dict[str, object], folder: Path) -> None:
    """`without` is the same task with no adapters."""
    (before,) = deliver(write_manifest(folder, without, name="before"), store).outcomes
    ours, earlier = (
        modelkiln.pull(each, store=store.address, output=folder / each).folder
        for each in (name, before.name)
    )
    said, base = _answers(ours, [name, *TAUGHT]), _answers(earlier, [name])
    entry, same = read_index(store).models[name], sum(said[key] == base[key] for key in base)
    row(
        f"{name}, the base",
        f"{same} of {len(base)} answers as before",
        f"KL {entry.checks.quality.kl:.3f}",
        "",
    )
    for adapter, taught in TAUGHT.items():
        right = sum(said[adapter, question] == answer for question, answer in taught.items())
        kl = entry.adapters[adapter].quality.kl
        ratio = f"KL {kl:.3f}, {kl / entry.checks.quality.kl:.2f} times the base's"
        row(f"{name}, {adapter}", f"{right} of {len(taught)} answers as taught", ratio, "")


def _one_format(quantization: str, loras: Path, folder: Path) -> None:
    store, name = open_store(folder / "store"), f"smol-{quantization}-MLC"
    usual = task(
        smollm("135M"), "smol", conv_template=None, quantization=quantization, targets=[CPU]
    )

    def run(**sources: str) -> float:
        adapters = {
            adapter: {"source": str(loras / own), "cases": str(loras / own / "cases.jsonl")}
            for adapter, own in sources.items()
        }
        path = write_manifest(folder, usual | {"adapters": adapters})
        return process(*KILN, "run", path, "--store", store.address).seconds

    first = run(support="support", legal="legal")
    _report_answers(store, name, usual | {"model_id": "before"}, folder)
    with Web(folder / "store") as web:

        def fetched() -> str:
            web.asked.clear()
            kiln("sync", name, "--store", web.url, "--output", folder / "device")
            sizes = {file.path: file.size for file in read_index(store).models[name].files}
            files = sum(sizes[file] for file, _ in web.asked if file != "index.json")
            return f"{files:,} bytes, and an index of {len(store.read('index.json').data):,}"

        fetched()
        second = run(support="retrained", legal="legal")
        row(
            f"{name}: retrain one",
            f"{second:.0f} s",
            f"the first run: {first:.0f} s",
            f"{second / first:.2f}",
        )
        half = (loras / "retrained" / "adapter_model.safetensors").stat().st_size // 2
        row(f"{name}: a device fetches", fetched(), f"half of PEFT's float32 file: {half:,}", "")
        kiln("rollback", name, "--store", store.address, "--reason", "A trial")
        row(f"{name}: after a rollback, it fetches", fetched(), "", "")


def run(scratch: Path) -> None:
    for name in TAUGHT:
        train(name, scratch / name)
    train("support", scratch / "retrained", seed=1)
    for quantization in ("q4f16_1", "q4f16_ft"):
        _one_format(quantization, scratch, scratch / quantization)
