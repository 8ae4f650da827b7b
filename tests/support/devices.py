"""Simulated devices, rollouts and reports. They need no extra."""

from modelkiln.client.sync.device import Device
from modelkiln.client.sync.state_machine import SyncOptions
from modelkiln.client.verify import read_receipt, verify_folder
from modelkiln.store import rollouts
from modelkiln.store.index import read_index
from modelkiln.store.reports import DeviceReport, report_key
from support import open_store
from support.versions import offer, uploaded


def device(root, id="orin", name="model", **options):
    return Device(id, root, [name], SyncOptions(**{"runtime": "kiln"} | options))


def sync(one, address):
    return one.sync(open_store(address))


def running(one):
    """The version at `current`, which must be whole."""
    folder = one.root / one.names[0] / "current"
    assert verify_folder(folder)[1] == []
    return read_receipt(folder).version


def held(store, name="model", **options):
    entry = uploaded(store, name, **options)
    assert offer(store, entry, hold=True) == "held"
    return entry


def roll_out(store, entry, percent=None, canaries=(), max_failures=None):
    seen = read_index(store).state(entry.name)
    reach = rollouts.Reach(percent, list(canaries), max_failures)
    return rollouts.roll_out(store, entry.name, seen, entry.version, reach)


def report(store, device, entry, failed=None, **said):
    if failed:
        said = {"result": "failed", "wanted": failed.version, "cause": "It crashed."} | said
    models = {entry.name: {"version": entry.version} | said}
    made = DeviceReport(hardware="Orin", models=models)
    store.write(report_key(device), made.model_dump_json().encode())
