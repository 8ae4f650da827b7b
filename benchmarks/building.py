"""Compiling, a whole build, pulling, and planning."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import KILN, Cost, best_time, compare, downloaded, process, row, smollm
from modelkiln.store import Store
from support import CPU, CUDA, find_tool, open_store, servers, task, write_manifest
from support.delivery import plan
from support.models import write_model
from support.versions import made_up, offer

_FETCH = """
import sys
from modelkiln.source import open_source
source = open_source(sys.argv[1])
source.fetch([*source.small_files, *source.weight_files])
"""
_PARSE = """
import sys, time
from modelkiln.airflow import dag, load_dags, pods
from airflow.serialization.serialized_objects import DagSerialization
start = time.perf_counter()
dags = load_dags(sys.argv[1])
parsed = time.perf_counter()
[DagSerialization.to_dict(made) for made in dags.values()]
print([parsed - start, time.perf_counter() - parsed])
"""


@contextmanager
def bucket(scratch: Path) -> Iterator[Store]:
    with servers.minio(scratch) as endpoint:
        variables = servers.S3_KEYS | {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with patch.dict(os.environ, variables):
            store = open_store("s3://bench")
            store.client.create_bucket(Bucket="bench")
            yield store


def compile_library(source: Path, quantization: str, target: str, output: Path) -> Cost:
    command = [
        "compile",
        source,
        "--quantization",
        quantization,
        "--target",
        target,
        "--output",
        output,
    ]
    return process(*KILN, *command, KILN_MLC_PYTHON="")


def compiling(scratch: Path) -> None:
    folder = downloaded("135M")
    ours = compile_library(folder, "q4f16_1", CUDA, scratch / "ours.so")
    stock = process(sys.executable, "-m", "benchmarks.stock", folder, CUDA, scratch / "stock.so")
    compare("Compile 135M for CUDA, cold", ours, "TVM's stock schedules and KV cache", stock)


def whole_build(scratch: Path) -> None:
    from modelkiln.pipeline.build.attempt import Attempt

    model, folder, output = smollm("1.7B"), downloaded("1.7B"), scratch / "pulled"
    manifest = write_manifest(
        scratch, task(model, conv_template="chatml", quantization="q4f16_ft", targets=[CUDA, CPU])
    )
    with bucket(scratch) as store, patch.dict(os.environ, KILN_QUALITY="false", KILN_MLC_PYTHON=""):
        job = plan(manifest, store).decisions[0].job
        steps = {"fetch": process(sys.executable, "-c", _FETCH, model, HF_HOME=scratch / "hub")}
        shutil.rmtree(scratch / "hub")
        whole = process(*KILN, "build", job.encode(), HF_HOME=scratch / "hub")
        (version,) = {item.key.rpartition("/")[0] for item in store.scan("models/")}
        output.mkdir()
        for item in store.scan(f"{version}/"):
            (output / Path(item.key).name).write_bytes(store.read(item.key).data)

        def upload() -> None:
            with ThreadPoolExecutor(4) as pool:
                attempt = Attempt(store, "again", output, pool)
                for path in output.iterdir():
                    attempt.send(path)
                attempt.files()

        steps |= {
            "convert": process(
                *KILN,
                "convert",
                folder,
                "--quantization",
                "q4f16_ft",
                "--output",
                scratch / "weights",
            ),
            "CUDA": compile_library(folder, "q4f16_ft", CUDA, scratch / "cuda.so"),
            "CPU": compile_library(folder, "q4f16_ft", CPU, scratch / "cpu.so"),
            "check": process(
                *KILN, "chat", output, "What is the capital of France?", "--max-tokens", 12
            ),
            "upload": Cost(best_time(upload, 1), 0),
        }
    listing = ", ".join(f"{name} {cost.seconds:.1f}" for name, cost in steps.items())
    compare(
        "Build 1.7B into MinIO, cold",
        whole,
        f"its steps alone ({listing})",
        Cost(sum(c.seconds for c in steps.values()), 0),
    )


def pulling(scratch: Path) -> None:
    output = scratch / "out"
    shard = os.urandom(31_250_000)
    entry = made_up("model", {f"params_shard_{n}.bin": shard for n in range(32)}, targets=())
    with bucket(scratch) as store:
        for file in entry.files:
            store.write(entry.prefix + file.path, shard)
        offer(store, entry)
        options = {"repeats": 5, "before": lambda: shutil.rmtree(output, ignore_errors=True)}
        ours = process(
            *KILN,
            "pull",
            "model",
            "--store",
            store.address,
            "--output",
            output,
            "--weights-only",
            **options,
        )
        theirs = process(
            find_tool("aws"),
            "s3",
            "sync",
            "--quiet",
            f"{store.address}/{entry.prefix}",
            output,
            **options,
        )
    compare("Pull 1 GB from MinIO, hashes checked", ours, "aws s3 sync", theirs)


@patch.dict(os.environ, KILN_MLC_PYTHON="")
def planning(scratch: Path) -> None:
    source, first = write_model(scratch / "source"), {}
    for count in (13, 130, 1300):
        tasks = [
            task(shutil.copytree(source, scratch / f"{count}-{n}", copy_function=os.link), f"m{n}")
            for n in range(count)
        ]
        path = write_manifest(scratch / str(count), *tasks)
        variables = os.environ | {
            "AIRFLOW_HOME": str(scratch / "airflow"),
            "KILN_WORKER_IMAGE": "image",
        }
        parsing = subprocess.run(
            [sys.executable, "-c", _PARSE, path.parent],
            env=variables,
            capture_output=True,
            check=True,
        )
        parse, serialize = json.loads(parsing.stdout.splitlines()[-1])
        times = {
            "Parse": parse,
            "Serialize": serialize,
            "Plan": best_time(lambda path=path: plan(path, open_store(scratch / "store")), 2),
        }
        first = first or times
        for work, seconds in times.items() if count > 13 else ():
            row(
                f"{work} {count:,} builds",
                f"{seconds:.2f} s",
                f"13 builds: {first[work]:.3f} s",
                f"{seconds / first[work]:.3g}",
            )
