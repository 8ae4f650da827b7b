"""`kiln fleet` and its page over 10,000 reports in MinIO, and a sync with nothing new."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3

from benchmarks.measure import KILN, Cost, best_time, compare, process
from modelkiln.store.records import Entry
from modelkiln.store.reports import DIGEST
from support import open_store, servers, tool
from support.devices import held, report, roll_out
from support.versions import published

DEVICES, CHANGED = 10_000, 140
"""That many heartbeats fall between two runs of the guard. Here each has something new."""
_WEIGHTS_READ = """
import sys
from modelkiln.cli import main
sys.addaudithook(lambda e, a: e == "open" and "params_shard" in str(a[0]) and os._exit(9))
import os
main()
"""


def run(scratch: Path) -> None:
    with servers.minio(scratch) as endpoint:
        s3 = servers.S3_KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        store = open_store("s3://bench", s3)
        store.client.create_bucket(Bucket="bench")
        env = s3 | {"KILN_STORE": store.address, "KILN_HOME": str(scratch / "home")}
        old, new = published(store, size=500_000_000), held(store)
        roll_out(store, new, 50)
        aws = tool("aws")

        sync = ["sync", "model", "--output", scratch / "models", "--no-selftest", "--device", "a"]
        roll_back = [*KILN, "rollback", "model"]
        process(*roll_back, **env)
        process(*KILN, *sync, **env)
        copy = [aws, "s3", "sync", f"s3://bench/{old.prefix}", scratch / "aws"]
        process(*copy, **env)
        ours = process(KILN[0], "-c", _WEIGHTS_READ, *sync, repeats=5, **env)
        compare("Sync 500 MB, nothing new", ours, "aws s3 sync", process(*copy, repeats=5, **env))
        roll_out(store, new, 50)

        def write(numbers: Iterable[int], entry: Entry = new) -> None:
            def one(number: int) -> None:
                failed = new if number % 50 == 0 else None
                report(store, f"orin-{number}", entry, failed, tokens_per_second=time.time() % 99)

            with ThreadPoolExecutor(8) as pool:
                list(pool.map(one, numbers))

        def change() -> None:
            write(range(CHANGED))

        write(range(DEVICES), old)
        fetch = process(aws, "s3", "sync", "--quiet", "s3://bench/reports", scratch / "all", **env)
        first = process(*KILN, "fleet", **env)
        compare(f"`kiln fleet`, {DEVICES:,} reports, none read before", first, "aws s3 sync", fetch)
        again = process(aws, "s3", "sync", "--quiet", "s3://bench/reports", scratch / "all", **env)
        later = max(process(*KILN, "fleet", before=change, **env) for _ in range(5))
        compare(f"`kiln fleet`, {CHANGED} of them new", later, "aws s3 sync", again)

        with servers.airflow_ui(scratch / "aws", os.environ | env) as ui:

            def load() -> Cost:
                headers = {"Authorization": f"Bearer {ui.token}"}
                url = f"{ui.address}/modelkiln/fleet"

                def get() -> None:
                    if urllib3.request("GET", url, headers=headers, timeout=60).status != 200:
                        raise SystemExit("The page failed.")

                return Cost(best_time(get, 1))

            costs = [change() or load() for _ in range(5)]
            compare(f"The page, {CHANGED} of them new", max(costs), "aws s3 sync", again)
            store.delete([DIGEST])
            compare("The page, none read before", load(), "aws s3 sync", fetch)
