"""A device with a watcher, syncs by hand and a stand-in server, whose faults a test can choose."""

from functools import partial
from shlex import quote

from modelkiln.client.verify import read_receipt
from modelkiln.errors import CheckError, KilnError
from support import open_store
from support.devices import device, running


def _selftest(faults, folder):
    if (faults / "machine").exists():
        raise KilnError("Self-test: The library was killed.")
    if (faults / f"selftest-{read_receipt(folder).version}").exists():
        raise CheckError("Self-test: Its logits differ.")
    return 10.0


class Site:
    def __init__(self, folder, store):
        self.store, self.offline = store, open_store(folder / "unreachable")
        self.root, self.faults, self._log = folder / "models", folder / "faults", folder / "log"
        self.slot = self.root / "model"
        self.faults.mkdir()
        self._log.touch()
        command = (
            f'echo "$MODEL_VERSION" >> {quote(str(self._log))}; '
            f'test ! -e {quote(str(self.faults))}/"command-$MODEL_VERSION"'
        )
        selftest = partial(_selftest, self.faults)
        self.watcher = device(self.root, selftest=selftest, command=command)
        self.hand = device(self.root, selftest=selftest)

    def spoil(self, entry, check):
        """Have a version fail its `selftest` or its `command`."""
        (self.faults / f"{check}-{entry.version}").touch()
        return entry

    def watch(self):
        """What the watcher reports after one sync."""
        return self.watcher.sync(self.store).models["model"]

    @property
    def restarts(self):
        """The version of each restart of the server, or None where it was stopped."""
        return [version or None for version in self._log.read_text().splitlines()]

    @property
    def serving(self):
        return self.restarts[-1] if self.restarts else None

    @property
    def current(self):
        """Its files must be whole."""
        return running(self.hand) if (self.slot / "current").is_symlink() else None
