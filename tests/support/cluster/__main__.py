"""The part outside the namespaces: cgroups and tidying up."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from modelkiln.source import open_source
from support import ROOT, find_tool, wait_for
from support.cluster import CONTROLLERS, FOLDER_VARIABLE
from support.models import SMOLLM

PROGRAMS = (
    "kube-apiserver kubelet kubectl etcd runc containerd buildah debootstrap ip minio openssl"
)
# Building images needs the host's network, but its mounts and processes must end with it.
FOR_IMAGES = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
FOR_NODE = [*FOR_IMAGES, "--net", "--uts", "--ipc", "--cgroup"]
CGROUPS = Path("/sys/fs/cgroup")


def obstacle():
    if os.geteuid():
        return "it needs root"
    if missing := [name for name in PROGRAMS.split() if not find_tool(name)]:
        return f"{', '.join(missing)} not installed: see scripts/install-tools"
    if subprocess.run([*FOR_NODE, "true"], capture_output=True).returncode:
        return "new namespaces are not allowed"
    if not os.access(CGROUPS / "memory" if (CGROUPS / "memory").is_dir() else CGROUPS, os.W_OK):
        return "cgroups are read-only"
    return None


def new_cgroups(stack):
    """Children of our own cgroups under v1. Under v2 a cgroup with processes can have none."""
    name = f"modelkiln-test-{os.getpid()}"
    made = [CGROUPS / name]
    if not (CGROUPS / "cgroup.controllers").exists():
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = {
            controller: path
            for _, controllers, path in lines
            for controller in controllers.split(",")
        }
        made = list({(CGROUPS / c).resolve() / own[c].lstrip("/") / name for c in CONTROLLERS})
    for group in made:
        group.mkdir()
        stack.callback(wait_for, lambda group=group: remove_cgroup(group), f"{group} to empty", 60)
        for file in ("cpuset.cpus", "cpuset.mems"):
            if (group / file).exists() and (group.parent / file).exists():
                (group / file).write_text((group.parent / file).read_text())
    return made


def remove_cgroup(group):
    """Succeeds only once no process is left in it."""
    for path, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            Path(path).rmdir()
    return not group.exists()


def main():
    if reason := obstacle():
        print(f"Skipping the cluster tests, because this host cannot run a cluster: {reason}.")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kiln-cluster-")))
        os.environ[FOLDER_VARIABLE] = str(folder)
        source = open_source(SMOLLM)
        shutil.copytree(
            source.fetch([*source.small_files, *source.weight_files]), folder / "smollm"
        )
        print("Building the images", flush=True)
        subprocess.run([*FOR_IMAGES, sys.executable, "-m", "support.cluster.images"], check=True)
        groups = new_cgroups(stack)

        def join():
            for group in groups:
                (group / "cgroup.procs").write_text(str(os.getpid()))

        command = [*FOR_NODE, sys.executable, "-m", "support.cluster.node", *sys.argv[1:]]
        return subprocess.run(command, cwd=ROOT, preexec_fn=join).returncode


if __name__ == "__main__":
    sys.exit(main())
