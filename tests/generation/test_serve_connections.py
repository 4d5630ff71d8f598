"""The server's sockets: address families, timeouts and the connection limit."""

import contextlib
import select
import socket
import sys

import pytest
from support import finish_process, skip_on_windows
from support.server import TIMEOUT_SECONDS, make_spy, read_response, run_server, run_server_process, wait_until

import s2s_cli
from s2s_cli.config.generation import AddressConfig
from s2s_cli.generation.results import Result
from s2s_cli.generation.server import app, server

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
PARTIAL_HEADERS = b"POST /generate HTTP/1.1\r\nHost: localhost\r\n"
PARTIAL_BODY = PARTIAL_HEADERS + b"Content-Length: 100\r\n\r\n{"
needs_dual_stack = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")


@pytest.fixture(scope="module")
def generator(toy_model):
    return s2s_cli.load(toy_model, threads=1)


@pytest.fixture
def short_timeout(monkeypatch):
    for module in (app, server):
        monkeypatch.setattr(module, "CLIENT_TIMEOUT_SECONDS", 0.5)


def open_connection(client, data):
    connection = socket.create_connection(("127.0.0.1", client.port), TIMEOUT_SECONDS)
    connection.sendall(data)
    return connection


def read_until_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass


@skip_on_windows("descriptor limit")
def test_server_responds_with_more_idle_connections_than_descriptors(toy_model):
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
        "from s2s_cli.generation.server import server; server.CLIENT_TIMEOUT_SECONDS = 3600\n"  # to force eviction
        "from s2s_cli.cli.main import main; main()"
    )
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
        process, client = stack.enter_context(run_server_process(toy_model, command=[sys.executable, "-c", program]))
        for _ in range(1100):
            stack.enter_context(open_connection(client, b""))
        assert client.get_results(["ab"])[0]["text"] == "A B"
        process.terminate()
        assert finish_process(process) == (0, "", "")


@pytest.mark.parametrize("data", [b"", PARTIAL_HEADERS, PARTIAL_BODY, HEALTH_REQUEST + PARTIAL_HEADERS])
def test_connection_limit_evicts_stalled_connections_only(generator, monkeypatch, data):
    monkeypatch.setattr(server, "_get_connection_limit", lambda _: 8)
    for module in (app, server):
        monkeypatch.setattr(module, "CLIENT_TIMEOUT_SECONDS", 3600)
    spy = make_spy(generator)
    with run_server(spy) as client, contextlib.ExitStack() as stack:
        active_connection = client.start_request({"lines": ["block"]})
        wait_until(lambda: spy.batches)
        stalled_connections = [stack.enter_context(open_connection(client, data)) for _ in range(10)]
        assert client.get_health().status == 200
        read_until_closed(stalled_connections[0])
        spy.gate.release()
        assert read_response(active_connection).status == 200


def test_connection_limit_delays_excess_requests_without_dropping_them(generator, monkeypatch):
    monkeypatch.setattr(server, "_get_connection_limit", lambda _: 4)
    with run_server(generator) as client:
        connections = [client.start_request({"lines": ["ab"]}) for _ in range(20)]
        assert [read_response(connection).status for connection in connections] == [200] * 20


@pytest.mark.parametrize("data", [b"", PARTIAL_HEADERS, HEALTH_REQUEST + PARTIAL_HEADERS])
def test_header_timeout_closes_connection(generator, short_timeout, data):
    with run_server(generator) as client, open_connection(client, data) as connection:
        read_until_closed(connection)


def test_header_timeout_is_not_extended_by_slow_headers(generator, short_timeout):
    with (
        run_server(generator) as client,
        open_connection(client, PARTIAL_HEADERS) as connection,
        pytest.raises(ConnectionError),
    ):
        for _ in range(600):
            connection.sendall(b"X: y\r\n")
            select.select([connection], [], [], 0.05)


def test_header_timeout_does_not_apply_during_decoding(generator, short_timeout):
    spy = make_spy(generator)
    with run_server(spy) as client:
        active_connection = client.start_request({"lines": ["block"]})
        wait_until(lambda: spy.batches)
        with open_connection(client, b"") as idle_connection:
            read_until_closed(idle_connection)
        spy.gate.release()
        assert read_response(active_connection).status == 200


def test_body_timeout_returns_408(generator, short_timeout):
    with run_server(generator) as client:
        assert read_response(client.start_request(b"{", {"Content-Length": "100"})).status == 408


def test_write_timeout_releases_queue_slot(generator, short_timeout):
    spy = make_spy(generator)
    spy.decode = lambda lines, *_: [Result("x" * 20_000, [], [])] * len(lines)  # exceeds the socket buffers
    with run_server(spy) as client, contextlib.closing(client.start_request({"lines": ["ab"] * 1000})) as connection:
        assert connection.getresponse().status == 200
        client.wait_for_queue(0)


@needs_dual_stack
def test_ipv6_socket_accepts_ipv4_clients(generator):
    with run_server(generator, host="::ffff:127.0.0.1") as client:
        assert client.get_health().status == 200


@needs_dual_stack
def test_ipv6_wildcard_requests_dual_stack(monkeypatch):
    calls = []

    def create_unbound_socket(address, **options):
        calls.append((address[0], options["dualstack_ipv6"]))
        return socket.socket(options["family"])

    monkeypatch.setattr(socket, "create_server", create_unbound_socket)
    server.bind_socket(AddressConfig(host="::")).close()
    assert calls == [("::", True)]
