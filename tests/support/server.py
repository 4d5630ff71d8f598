"""A server that runs on a thread of the test process, and an HTTP client for it."""

import contextlib
import copy
import http.client
import json
import re
import threading
import time
from types import SimpleNamespace

from s2s_cli.config.generation import AddressConfig, SearchConfig, ServerLimits
from s2s_cli.config.options import extract_config, select_options
from s2s_cli.generation.server.requests import RequestParser
from s2s_cli.generation.server.server import Server, bind_socket, get_allowed_hosts
from s2s_cli.progress import SILENT_LISTENER
from support import COMMAND, start_process

TIMEOUT_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_response(connection):
    """Return the `status`, `headers` and parsed `json` of the response on `connection`, and close it."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, json=json.loads(response.read()))


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/"

    def start_request(self, body=None, headers=None, method="POST", path="/generate"):
        """Send a request, and return its connection for `read_response`. A dict `body` is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def send_request(self, *arguments, **keywords):
        return read_response(self.start_request(*arguments, **keywords))

    def get_results(self, lines, **options):
        response = self.send_request({"lines": lines, **options})
        assert response.status == 200, response.json
        return response.json["results"]

    def get_health(self, headers=None):
        return self.send_request(headers=headers, method="GET", path="/health")

    def wait_for_queue(self, request_count):
        wait_until(lambda: self.get_health().json["queue"] == request_count)


@contextlib.contextmanager
def run_server(generator, **options):
    """Serve `generator` on a thread with the `options` of `s2s serve`, and yield a Client."""
    address = extract_config(AddressConfig, options | {"port": 0})
    parser = RequestParser(select_options(SearchConfig, options), extract_config(ServerLimits, options))
    with bind_socket(address) as server_socket:
        server = Server(generator, "<b>model", parser, get_allowed_hosts(address, server_socket), SILENT_LISTENER)
        client = Client(server_socket.getsockname()[1])
        thread = threading.Thread(target=server.run, args=[[server_socket]], daemon=True)
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


@contextlib.contextmanager
def run_server_process(model, *arguments, command=COMMAND):
    """Run `s2s serve` on `model` with `arguments` in a child process, and yield the process and a Client."""
    process = start_process("serve", model, "--port", 0, "--threads", 1, *arguments, command=command)
    try:
        yield process, Client(int(re.search(rb"http://127.0.0.1:(\d+)", process.stderr.readline())[1]))
    finally:
        process.kill()


def make_spy(generator):
    """Return a copy of `generator` that records its `batches`, blocks on `gate` for "block", and raises for "fail"."""

    def decode(lines, *arguments):
        if lines:
            spy.batches.append(lines)
        if "block" in lines:
            assert spy.gate.acquire(timeout=TIMEOUT_SECONDS)
        if "fail" in lines:
            raise RuntimeError("a secret")
        return generator.decode(lines, *arguments)

    spy = copy.copy(generator)
    spy.batches, spy.gate, spy.decode = [], threading.Semaphore(0), decode
    return spy
