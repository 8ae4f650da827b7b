import os
import pty
import subprocess

import pytest

from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.conversation import Conversation
from support import KILN, THREADS, kiln
from support.serving import pulled_once

pytestmark = pytest.mark.xdist_group("chat")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pulled_once(tmp_path_factory.mktemp("lorem"))


def test_a_full_context_forgets_the_earliest_turns_and_a_refused_question_is_no_turn(folder):
    sampling = Sampling(max_new_tokens=2)
    chat = Conversation(folder, None, None, system=None, sampling=sampling, threads=THREADS)
    for letter in "abc":
        assert "".join(said.content for said in chat.ask(letter * 800)) == " Lorem ipsum"
    with pytest.raises(InputError, match="takes 1 to 2047"):
        list(chat.ask("d" * 2048))
    assert [turn["content"][0] for turn in chat.turns] == ["b", " ", "c", " "]


def test_at_a_terminal_a_bad_question_does_not_end_the_conversation(folder):
    ours, theirs = pty.openpty()
    command = [*KILN, "chat", folder, "--max-tokens", "2"]
    os.write(ours, b"x" * 2100 + b"\n/reset\nHi\n\x04")
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=300)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert (done.returncode, done.stdout) == (0, "> > >  Lorem ipsum\n> ")
    assert "error: The prompt has 2100 tokens" in done.stderr


def test_turns_that_are_not_utf_8_are_refused_by_name(folder):
    command = [*KILN, "chat", folder]
    done = subprocess.run(command, input="Café\n".encode("utf-16"), capture_output=True)
    assert (done.returncode, b"is not UTF-8" in done.stderr) == (2, True)


def test_sampling_options_apply_and_a_wrong_one_is_named(folder):
    hot = ("chat", folder, "Hi", "--max-tokens", 3, "--temperature", 50, "--seed", 1)
    assert kiln(*hot, "--top-k", 1).stdout == " Lorem ipsum dolor\n" != kiln(*hot).stdout
    assert "--sampling: top_n" in kiln(*hot, "--sampling", '{"top_n": 1}', expect=2).stderr
