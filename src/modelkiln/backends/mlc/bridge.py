"""Runs inside mlc-llm's own interpreter, so it imports nothing of modelkiln.

bridge.py describe|lacking REPLY FUNCTIONS
bridge.py gen_config|convert_weight|compile ARGUMENT...
bridge.py logits|answer REPLY REQUEST
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parents[2] / "libtvm" / "sources.py"
OPTIONAL_OVERRIDES = (
    "sliding_window_size",
    "attention_sink_size",
    "tensor_parallel_shards",
    "pipeline_parallel_stages",
)


def models() -> dict[str, Any]:
    """mlc-llm's table of models. Only a flag there keeps Gemma 2 from q4f16_ft."""
    from mlc_llm.model import MODELS

    gemma2 = MODELS.get("gemma2")
    if gemma2 and "ft-quant" not in gemma2.quantize:
        try:
            from mlc_llm.quantization.model_quantization import make_quantization_functions

            gemma2.quantize["ft-quant"] = make_quantization_functions(gemma2.model)["ft-quant"]
        except ImportError:
            # In older releases this one does the same, with whichever quantizer it is given.
            gemma2.quantize["ft-quant"] = gemma2.quantize["group-quant"]
    return dict(MODELS)


def nvcc(option: str) -> str:
    program = shutil.which("nvcc")
    if program is None:
        return ""
    return subprocess.run([program, option], capture_output=True, text=True, check=False).stdout


def lacking(functions: list[str]) -> list[str]:
    import mlc_llm  # noqa: F401  # It loads a library that brings functions too.
    import tvm

    return [name for name in functions if tvm.get_global_func(name, allow_missing=True) is None]


def describe(functions: list[str]) -> dict[str, Any]:
    import mlc_llm
    from mlc_llm.interface.gen_config import CONV_TEMPLATES
    from mlc_llm.quantization import QUANTIZATION

    names = (
        (str(d.metadata["Name"]).lower().replace("_", "-"), d.version)
        for d in metadata.distributions()
    )
    wheels = {name: version for name, version in names if re.match("mlc-|apache-tvm$", name)}
    release = re.search(r"release (\d+)\.(\d)", nvcc("--version"))
    table = models()
    kinds = sorted({q.kind for q in QUANTIZATION.values()})

    def abilities(model: Any) -> int:
        """A bit for each kind of quantization, then for each override. A pod's reply is 4 KiB."""
        fields = {field.name for field in dataclasses.fields(model.config)}
        flags = [kind in model.quantize for kind in kinds] + [
            key in fields for key in OPTIONAL_OVERRIDES
        ]
        return sum(flag << bit for bit, flag in enumerate(flags))

    return {
        "version": next(
            (v for name, v in wheels.items() if name.startswith("mlc-llm")), mlc_llm.__version__
        ),
        "wheels": " ".join(f"{name}=={version}" for name, version in sorted(wheels.items())),
        "cuda": int("".join(release.groups())) if release else None,
        "gpus": sorted({int(sm) for sm in re.findall(r"compute_(\d+)", nvcc("--list-gpu-arch"))}),
        "abilities": [*kinds, *OPTIONAL_OVERRIDES],
        "models": {name: abilities(model) for name, model in table.items()},
        "quantizations": {name: kinds.index(q.kind) for name, q in QUANTIZATION.items()},
        "templates": " ".join(sorted(CONV_TEMPLATES)),
        "sources": runpy.run_path(str(SOURCES))["sources_digest"](),
        "lacks": lacking(functions),
    }


def state_makers(metadata: dict[str, Any], has: Callable[[str], bool]) -> list[str]:
    """The functions from which the engine would take its cache, its recurrent state, or both."""
    flashinfer, tir, rnn = (
        f"create_{kind}"
        for kind in ("flashinfer_paged_kv_cache", "tir_paged_kv_cache", "rnn_state")
    )
    hybrid = metadata.get("kv_state_kind") == "hybrid"
    if has(flashinfer) and metadata.get("sliding_window_size", -1) == -1:
        return [flashinfer, *[rnn] * hybrid]
    return [tir, rnn] if hybrid else [rnn if has(rnn) else tir]


def logits(request: dict[str, Any]) -> str:
    """Saves the logits after each step, through mlc-llm's own TVM. The engine hides them."""
    import numpy as np
    import tvm
    from tvm.contrib import tvmjs

    runtime, device, steps = tvm.runtime, tvm.device(request["device"]), request["steps"]
    machine = tvm.relax.VirtualMachine(runtime.load_module(request["library"]), device)

    def has(name: str) -> bool:
        try:
            return machine[name] is not None
        except AttributeError:
            return False

    load = getattr(tvmjs, "load_tensor_cache", None) or tvmjs.load_ndarray_cache
    weights = load(request["folder"], device)[0]
    metadata = json.loads(machine["_metadata"]())
    params = [weights[param["name"]] for param in metadata["params"]]
    shape = getattr(runtime, "ShapeTuple", None) or __import__("tvm_ffi").Shape
    window = metadata.get("sliding_window_size", -1)
    paged = (1, sum(map(len, steps)) + 16, max(map(len, steps)), 16, int(window != -1))
    states = [
        machine[name](*(shape([n]) for n in ((1, 1) if "rnn" in name else paged)))
        for name in state_makers(metadata, has)
    ]

    def builtin(name: str, *arguments: object) -> Any:
        return tvm.get_global_func(f"vm.builtin.{name}")(*arguments)

    def each_state(name: str, *arguments: object) -> None:
        for state in states:
            builtin(f"kv_state_{name}", state, *arguments)

    def numbers(values: list[int]) -> Any:
        return (getattr(runtime, "tensor", None) or tvm.nd.array)(np.array(values, "int32"), device)

    each_state("add_sequence", 0)
    if window != -1:
        sink = max(metadata.get("attention_sink_size", 0), 0)
        builtin("attention_kv_cache_enable_sliding_window_for_seq", states[0], 0, window, sink)
    rows, batched = [], len(states) > 1  # a model with both has only the batch functions
    for ids in steps:
        embedded = machine["embed"](numbers(ids), params)
        inputs = [builtin("reshape", embedded, shape([1, *embedded.shape]))]
        inputs += [numbers([len(ids) - 1])] if batched and ids[1:] else []
        each_state("begin_forward", shape([0]), shape([len(ids)]))
        step = machine["batch_" * batched + ("prefill" if ids[1:] else "decode")]
        rows.append(step(*inputs, *states, params)[0].numpy().reshape(-1))
        each_state("end_forward")
    np.save(request["output"], np.array(rows))
    return str(request["output"])


def end_with_any_thread() -> None:
    """End the process if any thread fails. The engine's caller would otherwise wait for ever."""
    report = threading.excepthook

    def report_and_exit(failure: threading.ExceptHookArgs) -> None:
        report(failure)
        os._exit(1)

    threading.excepthook = report_and_exit


def answer(request: dict[str, Any]) -> list[str]:
    from mlc_llm import MLCEngine

    end_with_any_thread()
    engine = MLCEngine(
        request["folder"], request["device"], model_lib=request["library"], mode="local"
    )
    replies = []
    for question, tokens in request["questions"]:
        asked = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
        replies.append(engine.chat.completions.create(**asked, temperature=0))
        engine.reset()  # its prefix cache would give the next one a wrong recurrent state
    engine.terminate()
    return [str(reply.choices[0].message.content) for reply in replies]


def main(command: str, *arguments: str) -> None:
    if command in ("gen_config", "convert_weight", "compile"):
        models()
        importlib.import_module(f"mlc_llm.cli.{command}").main(list(arguments))
        return
    reply, request = arguments
    questions: list[Callable[[Any], object]] = [describe, lacking, logits, answer]
    result = {ask.__name__: ask for ask in questions}[command](json.loads(request))
    Path(reply).write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # an engine's threads can outlive it


if __name__ == "__main__":
    sys.path.pop(0)  # this folder's modules must not hide mlc-llm's
    if importlib.util.find_spec("mlc_llm") is None:
        sys.exit(f"{sys.executable} has no mlc_llm.")
    try:
        main(*sys.argv[1:])
    except Exception:  # TVM's own hook prints nothing of its parser's errors
        sys.stdout.flush()
        traceback.print_exc()
        sys.exit(1)
