"""`s2s generate` at a terminal."""

import os
import select
import signal
import subprocess

import pytest
from support import ENVIRONMENT, start_process

pty = pytest.importorskip("pty")
pytest.importorskip("readline")

UP, LEFT, BACKSPACE, END_OF_INPUT = "\x1b[A", "\x1b[D", "\x7f", "\x04"


class PromptSession:
    def __init__(self, *arguments, stdout=None):
        self.terminal, child_terminal = pty.openpty()
        environment = ENVIRONMENT | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull}
        self.process = start_process(
            *arguments, stdin=child_terminal, stdout=stdout or child_terminal, stderr=child_terminal, env=environment
        )
        os.close(child_terminal)
        self.greeting = self.send_keys("")

    def send_keys(self, keys):
        """Send `keys`, and return the lines that are displayed up to the next prompt."""
        os.write(self.terminal, keys.encode())
        output = b""
        while not output.replace(b"\x1b[?1034h", b"").endswith(b"\n> "):
            assert select.select([self.terminal], [], [], 60)[0], output
            output += os.read(self.terminal, 4096)
        return output.decode().split("\r\n")[:-1]


def test_prompt_supports_editing_and_history(toy_model):
    session = PromptSession("generate", toy_model)
    assert len(session.greeting) == 1 and "Ctrl-D" in session.greeting[0]
    assert session.send_keys("abc\n")[1:] == ["A B C"]
    assert session.send_keys(f"fd{LEFT}e\n")[1:] == ["F E D"]
    assert session.send_keys(f"{UP}{UP}{BACKSPACE}d\n")[1:] == ["A B D"]
    assert session.send_keys(f"be한{BACKSPACE}d\n")[1:] == ["B E D"]
    assert session.send_keys("\n")[1:] == [""]
    assert "'한'" in session.send_keys("a한\n")[-1]
    os.write(session.terminal, END_OF_INPUT.encode())
    assert session.process.wait(60) == 0


def test_prompt_is_omitted_from_redirected_output_and_exits_on_sigint(toy_model):
    session = PromptSession("generate", toy_model, stdout=subprocess.PIPE)
    session.send_keys("abc\n")
    session.process.send_signal(signal.SIGINT)
    assert (session.process.stdout.read(), session.process.wait(60)) == (b"A B C\n", 130)
