"""Delivered folders, and `kiln serve` over them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import openai

import modelkiln
from modelkiln._util import disk
from modelkiln.settings import load_settings
from support import KILN, open_store, task, write_manifest
from support.delivery import deliver


def pulled(folder, model="_lorem", **more):
    """Deliver a model into `folder`/store, and pull every library of it into `folder`/pulled."""
    store = open_store(folder / "store")
    (outcome,) = deliver(write_manifest(folder, task(model, **more)), store).outcomes
    targets = more.get("targets", ())
    return modelkiln.pull(
        outcome.name, store=store.address, output=folder / "pulled", targets=targets
    ).folder


def pulled_once(folder, name="lorem", make=pulled):
    """A copy in `folder` of what `make` delivers and pulls, which a test run does only once."""
    kept = load_settings().cache / "pulled" / name
    kept.parent.mkdir(parents=True, exist_ok=True)
    with disk.locked(kept.with_suffix(".lock")):
        if not (kept / "pulled").exists():
            shutil.rmtree(kept, ignore_errors=True)
            make(kept)
    return shutil.copytree(kept, folder, dirs_exist_ok=True) / "pulled"


@contextmanager
def serving(folder, *options, command=KILN, key="none", **environment):
    """An OpenAI client. At the end the server must stop when it is asked to, with no traceback."""
    with subprocess.Popen(
        [*command, "serve", folder, "--port", "0", *map(str, options)],
        env=os.environ | environment,
        cwd=folder.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), server.stderr.read()
            with openai.OpenAI(base_url=address, api_key=key, max_retries=0) as client:
                yield client
        finally:
            server.terminate()
        errors = server.communicate(timeout=60)[1]
    assert (server.returncode, "Traceback" in errors) == (0, False), errors


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    return client.chat.completions.create(
        model="any", messages=messages, **({"temperature": 0} | options)
    )


def text_of(reply):
    """Of a reply that is whole or streamed."""
    if isinstance(reply, openai.Stream):
        return "".join(choice.delta.content for chunk in reply for choice in chunk.choices)
    return reply.choices[0].message.content
