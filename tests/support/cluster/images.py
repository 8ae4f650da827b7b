"""Builds the project's two Dockerfiles from a local Debian base, with no registry."""

import json
import os
import re
import resource
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import ROOT
from support.cluster import AIRFLOW, CHANGED_WORKER, PAUSE, WORKER, folder, run

BASE = "localhost/base:test"
PAUSE_PROGRAM = "#include <unistd.h>\nint main(void) { for (;;) pause(); }\n"


def buildah(command, *arguments):
    here = folder()
    options = (
        [] if command in ("inspect", "run") else [f"--signature-policy={here / 'policy.json'}"]
    )
    if command in ("build", "from"):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        processes = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        limits = [f"--ulimit=nofile={soft}:{hard}", f"--ulimit=nproc={processes}:{processes}"]
        options += ["--isolation=chroot", "--network=host", "--pull=never", *limits]
    storage = [f"--root={here / 'images'}", f"--runroot={here / 'images-run'}"]
    environment = os.environ | {
        "CONTAINERS_CONF": str(here / "containers.conf"),
        "BUILDAH_ISOLATION": "chroot",
        "TMPDIR": str(here),
    }
    return run("buildah", *storage, command, *options, *arguments, env=environment)


def from_folder(name, content, *instructions):
    recipe = content.with_suffix(".Dockerfile")
    recipe.write_text("\n".join(["FROM scratch", "COPY . /", *instructions]))
    buildah("build", f"--file={recipe}", f"--tag={name}", content)


def base():
    """Debian with pip, and the certificates that this host trusts."""
    root = folder() / "base"
    run(
        "debootstrap",
        "--variant=minbase",
        "--include=python3-venv,ca-certificates",
        "bookworm",
        root,
    )
    run("chroot", root, "apt-get", "clean")
    run("chroot", root, "python3", "-m", "venv", "/opt/python")
    trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    shutil.copy(trusted, root / "etc" / "host.crt")
    (root / "etc" / "pip.conf").write_text("[global]\ncert = /etc/host.crt\ntimeout = 180\n")
    shutil.rmtree(root / "dev")
    from_folder(BASE, root, "ENV PATH=/opt/python/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")


def pause():
    root = folder() / "pause"
    root.mkdir()
    run("gcc", "-static", "-xc", "-", "-o", root / "pause", input=PAUSE_PROGRAM)
    from_folder(PAUSE, root, 'ENTRYPOINT ["/pause"]')


def export(name):
    archive = folder() / f"{Path(name).name.partition(':')[0]}.tar"
    buildah("push", name, f"docker-archive:{archive}:{name}")


def build_worker(name, context):
    arguments = [
        f"--build-arg={pair}" for pair in (f"BASE={BASE}", "MLC_PACKAGES=", "EXTRAS=build")
    ]
    recipe = f"--file={ROOT / 'Dockerfile.worker'}"
    buildah("build", "--layers", recipe, f"--tag={name}", *arguments, context)


def worker():
    """Also that of a later release: its source differs, and so does its toolchain."""
    context = folder() / "context"
    for name in ("src", "requirements"):
        shutil.copytree(ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, context)
    build_worker(WORKER, ROOT)
    version = context / "src" / "modelkiln" / "__init__.py"
    version.write_text(re.sub(r'(__version__ = "[\d.]+)', r"\1.post1", version.read_text()))
    build_worker(CHANGED_WORKER, context)
    for name in (WORKER, CHANGED_WORKER, PAUSE):
        export(name)


def main():
    (folder() / "policy.json").write_text(
        json.dumps({"default": [{"type": "insecureAcceptAnything"}]})
    )
    (folder() / "containers.conf").write_text(
        '[engine]\nhelper_binaries_dir = ["/usr/lib/podman"]\n'
    )
    base()
    pause()
    with ThreadPoolExecutor() as pool:
        airflow = pool.submit(
            buildah, "build", f"--tag={AIRFLOW}", f"--build-arg=BASE={BASE}", ROOT
        )
        worker()
        airflow.result()


if __name__ == "__main__":
    main()
