"""Run the manual's shell examples on any platform, in this process where possible, to avoid importing torch again."""

import json
import re
import shlex
import sys
import threading
import zipfile
from pathlib import Path

from s2s_cli.generation.server.server import Server
from support import finish_process, start_process
from support.server import Client

SHORT_RUN = "--steps 6 --hidden 32 --embedding 16 --threads 1"
# Runs a wheel's module with torch and s2s_cli unavailable.
_RUN_WHEEL = (
    "import runpy, sys; sys.modules.update(torch=None, s2s_cli=None); sys.path.insert(0, 'site'); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


class ManualShell:
    """Supports one pipe, `>`, and the programs that the manual uses. Replaces --time-limit with SHORT_RUN."""

    def __init__(self, s2s, monkeypatch):
        self.s2s, self.downloads, self.servers = s2s, {}, []
        monkeypatch.setattr(Server, "run_until_signal", lambda server, socket: self._start_server(server, socket.dup()))

    def run_script(self, script):
        """Run each line of `script`, and return the last one's standard output."""
        return [self._run_line(line) for line in script.splitlines()][-1]

    def close(self):
        for server, thread, _ in self.servers:
            server.should_exit = True
            thread.join(60)

    def _run_line(self, line):
        argv = shlex.split(re.sub(r"--time-limit \S+", SHORT_RUN, line), comments=True)
        text = ""
        if "|" in argv:
            text, argv = self._run_command(argv[: argv.index("|")], ""), argv[argv.index("|") + 1 :]
        if argv[-2] == ">":
            Path(argv[-1]).write_text(self._run_command(argv[:-2], text), "utf-8", newline="")
            return ""
        return self._run_command(argv, text)

    def _run_command(self, argv, stdin):
        match argv:
            case ["s2s", command, *arguments]:
                return self.s2s(command, *arguments, *(["--port", 0] if command == "serve" else []), stdin=stdin).out
            case ["echo", text]:
                return text + "\n"
            case ["printf", text]:
                return text.replace("\\t", "\t").replace("\\n", "\n")
            case ["python3", *arguments]:
                return _run_python(*arguments)
            case ["curl", "-fO", pattern]:
                prefix, choices, suffix = re.split("[{}]", pattern.rpartition("/")[2])
                for name in (prefix + choice + suffix for choice in choices.split(",")):
                    Path(name).write_text(self.downloads[name], "utf-8")
                return ""
            case ["curl", "http://127.0.0.1:8000/generate", "-d", body]:
                response = Client(self.servers[-1][2]).send_request(body.encode())
                assert response.status == 200
                return json.dumps(response.json)
            case ["pip", "install", pattern]:
                (wheel,) = Path().glob(pattern)
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall("site")
                return ""
            case [program, *arguments] if program.startswith("s2s-"):
                return _run_python("-c", _RUN_WHEEL, program.replace("-", "_"), *arguments)
        raise AssertionError(f"ManualShell does not support {argv}")

    def _start_server(self, server, socket):
        thread = threading.Thread(target=server.run, args=[[socket]], daemon=True)
        self.servers.append((server, thread, socket.getsockname()[1]))
        thread.start()


def _run_python(*arguments):
    exit_code, stdout, stderr = finish_process(start_process(*arguments, command=[sys.executable]))
    assert exit_code == 0, stderr
    return stdout
