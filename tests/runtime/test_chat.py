import os
import pty
import subprocess

import pytest

from modelkiln.errors import InputError
from modelkiln.runtime.chat import Conversation
from modelkiln.runtime.sampling import Sampling
from support import KILN, THREADS
from support.serving import pulled


def test_a_full_context_forgets_the_earliest_turns_and_a_refused_question_is_no_turn(tmp_path):
    chat = Conversation(
        pulled(tmp_path), None, system=None, limit=2, sampling=Sampling(), threads=THREADS
    )
    for letter in "abc":
        assert "".join(chat.ask(letter * 800)) == " Lorem ipsum"
    with pytest.raises(InputError, match="takes 1 to 2047"):
        list(chat.ask("d" * 2048))
    assert [turn.content[0] for turn in chat.turns] == ["b", " ", "c", " "]


def test_at_a_terminal_a_bad_question_does_not_end_the_conversation(tmp_path):
    ours, theirs = pty.openpty()
    command = [*KILN, "chat", pulled(tmp_path), "--max-tokens", "2"]
    os.write(ours, b"x" * 2100 + b"\n/reset\nHi\n\x04")
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=300)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert (done.returncode, done.stdout) == (0, "> > >  Lorem ipsum\n> ")
    assert "error: The prompt has 2100 tokens" in done.stderr


def test_turns_that_are_not_utf_8_are_refused_by_name(tmp_path):
    command = [*KILN, "chat", pulled(tmp_path)]
    done = subprocess.run(command, input="Café\n".encode("utf-16"), capture_output=True)
    assert (done.returncode, b"is not UTF-8" in done.stderr) == (2, True)
