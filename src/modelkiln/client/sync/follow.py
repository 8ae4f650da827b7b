"""Moves one model of a device to the version that is due, or back to the last good one.

The state is written before each step that it must outlast, so a sync may be cut off anywhere.
"""

import logging
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln._util.gpu import find_gpu
from modelkiln._util.text import digest
from modelkiln.client.choose import Chosen, choose_libraries
from modelkiln.client.install import Installation, with_libraries
from modelkiln.client.ledger import Seen, distrust
from modelkiln.client.runtimes import named_server
from modelkiln.client.sync.slot import Passed, Slot
from modelkiln.client.verify import read_receipt
from modelkiln.errors import CheckError, InputError, KilnError
from modelkiln.store.base import Store
from modelkiln.store.records import Library
from modelkiln.targets import Target

log = logging.getLogger(__name__)
_TRIES = 3


class UnfitError(InputError):
    """A version has nothing that runs here. It is tried again, since the device may change."""


@dataclass(frozen=True)
class Wishes:
    targets: list[str] = field(default_factory=list)
    weights_only: bool = False
    runtime: str | None = None
    selftest: Callable[[Path], float | None] = lambda _: None
    """Gives tokens a second, or None if it cannot test. CheckError is the version's fault."""
    command: str | None = None
    timeout: float = 1800

    def folder(self, version: str) -> str:
        """With other libraries, a version is on trial anew."""
        asked = [self.targets, self.weights_only, self.runtime]
        return f"{version}+{digest(asked)[:6]}" if any(asked) else version


@dataclass
class Follower:
    slot: Slot
    wishes: Wishes
    changed: bool = False

    def follow(self, store: Store, due: Chosen) -> None:
        """Raises CheckError if the version is refused, now or from before."""
        state, version = self.slot.state, due.entry.version
        name = self.wishes.folder(version)
        if state.good and state.good.folder == name:
            self._install(store, due, name)  # which mends it, if it was damaged
            return
        if state.tries.get(version, 0) >= _TRIES:
            self.refuse(version, f"The device or its sync stopped in each of {_TRIES} trials.")
        if version in state.refused:
            raise CheckError(state.refused[version])
        distrust(self.slot.folder(name))
        self._install(store, due, name)
        self.adopt(version, name)

    def adopt(self, version: str, name: str) -> None:
        """Of a version whose folder is whole."""
        state = self.slot.state
        state.tries = {version: state.tries.get(version, 0) + 1}
        self.slot.save()
        try:
            passed = state.previous
            if not (passed and passed.folder == name):
                speed = self.wishes.selftest(self.slot.folder(name))
                passed = Passed(version=version, folder=name, tokens_per_second=speed)
            self._move(passed)
            state.previous, state.good, state.moving = state.good, passed, False
        except (KilnError, OSError) as error:
            if isinstance(error, CheckError):
                self.refuse(version, str(error))
                with suppress(OSError):
                    self.slot.save()
            self.try_to_settle()
            raise
        finally:
            state.tries = {}
            self.slot.save()

    def refuse(self, version: str, cause: str) -> None:
        self.slot.state.refused[version] = cause[:1000]
        self.slot.state.tries = {}

    def settle(self) -> None:
        """After a trial that failed or was cut off, return to the last good version."""
        state = self.slot.state
        good = state.good.folder if state.good else None
        if state.moving or self.slot.linked("current") != good:
            self.changed = True
            self.slot.point("current", good)  # first, since a full disk takes no state
            if state.good:
                log.warning("%s is back at %s.", self.slot.root.name, state.good.version)
                self._announce(state.good)
            state.moving = False
        elif state.good and state.announced not in (None, good):
            self._announce(state.good)
        if state.good or state.refused:
            self.slot.point("previous", state.previous.folder if state.previous else None)
            self.slot.save()

    def try_to_settle(self) -> None:
        """Where a failure should not keep another version from mending matters."""
        try:
            self.settle()
        except (KilnError, OSError) as error:
            log.error("error: %s", error)

    def _move(self, to: Passed) -> None:
        self.slot.state.moving = True
        self.slot.save()
        self.slot.point("current", to.folder)
        self.changed = True
        self._announce(to)

    def _announce(self, passed: Passed) -> None:
        if not self.wishes.command:
            return
        told = {
            "MODEL_NAME": self.slot.root.name,
            "MODEL_VERSION": passed.version,
            "MODEL_DIR": str(self.slot.root / "current"),
        }
        with subprocess.Popen(
            self.wishes.command,
            shell=True,
            env=os.environ | told,
            stdin=subprocess.DEVNULL,
            stdout=2,
            start_new_session=True,
        ) as process:
            try:
                code = process.wait(self.wishes.timeout)
            except BaseException as error:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                raise CheckError(
                    f"The --on-change command did not end in {self.wishes.timeout:g} s. It should "
                    "restart a server, and not be one."
                ) from None
        if code:
            raise CheckError(f"The --on-change command exited with {code}. See the device's log.")
        self.slot.state.announced = passed.folder

    def _install(self, store: Store, due: Chosen, name: str) -> None:
        passed, folder = self.slot.state.passed, self.slot.folder(name)
        # A version keeps the libraries with which it passed, whatever the device seems to have now.
        had = self._libraries_in(name) if name in passed else None
        libraries = [lib for lib in due.entry.libraries if lib.target in (had or ())]
        receipt = with_libraries(due.entry, self._choose(due) if had is None else libraries)
        donors = [self.slot.folder(other) for other in passed if other != name]
        seen = Seen.of(due.index)
        Installation(store, receipt, seen, due.signed_index, True, donors).into(folder)

    def _libraries_in(self, name: str) -> list[str] | None:
        try:
            return [library.target for library in read_receipt(self.slot.folder(name)).libraries]
        except InputError:
            return None

    def _choose(self, due: Chosen) -> list[Library]:
        wishes, good = self.wishes, self.slot.state.good
        if wishes.weights_only:
            return []
        had = map(Target.find, (self._libraries_in(good.folder) or ()) if good else ())
        if not wishes.targets and any(target and target.sm for target in had) and not find_gpu():
            raise KilnError(
                "The current version runs on a GPU, and none is found now. Check the driver, or "
                "name the CPU's library with --target."
            )
        told = named_server(wishes.runtime) if wishes.runtime else None
        try:
            return choose_libraries(due.entry, wishes.targets, told)
        except InputError as error:
            raise UnfitError(str(error)) from None
