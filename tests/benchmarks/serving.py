"""The server: start-up, latency, throughput, and memory over many requests."""

import contextlib
import itertools
import json
import re
import selectors
import socket
import statistics
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from decoding import SEARCHES, prepare_exports
from harness import ENVIRONMENT, S2S, measure_median_seconds, print_row

import s2s_cli

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclass
class LoadTestResult:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    error_count: int = 0

    @property
    def rate(self):
        return len(self.latencies) / self.seconds

    def get_latency_ms(self, percentile):
        return 1000 * statistics.quantiles(self.latencies, n=100, method="inclusive")[percentile - 1]


def build_request(lines, **options):
    body = json.dumps({"lines": lines, **options}).encode()
    return b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def run_load_test(port, requests, request_count, client_count=1):
    """Send `request_count` of `requests` to `port` from `client_count` clients, each with one request in flight.

    The clients are raw sockets on one thread, because an HTTP library would use more CPU time than the server.
    """
    result, pending_requests = LoadTestResult(), itertools.islice(itertools.cycle(requests), request_count)
    with selectors.DefaultSelector() as selector:

        def send_next(connection, state):
            if message := next(pending_requests, None):
                state[:] = time.perf_counter(), bytearray()
                connection.sendall(message)
            else:
                selector.unregister(connection)
                connection.close()

        start_time = time.perf_counter()
        for _ in range(client_count):
            connection = socket.create_connection(("127.0.0.1", port))
            send_next(connection, selector.register(connection, selectors.EVENT_READ, []).data)
        while selector.get_map():
            for key, _ in selector.select():
                send_time, response = key.data
                if not (chunk := key.fileobj.recv(1 << 16)):
                    raise ConnectionError("The server closed a connection.")
                response += chunk
                body_offset = response.find(b"\r\n\r\n") + 4
                if body_offset >= 4 and len(response) == body_offset + int(_CONTENT_LENGTH.search(response)[1]):
                    result.latencies.append(time.perf_counter() - send_time)
                    result.error_count += not response.startswith(b"HTTP/1.1 200")
                    send_next(key.fileobj, key.data)
    result.seconds = time.perf_counter() - start_time
    return result


@contextlib.contextmanager
def run_server(model):
    """Serve `model` in a child process, and yield the process and its port."""
    command = [*S2S, "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        try:
            address = next(line for line in process.stderr if "http://" in line)
            yield psutil.Process(process.pid), int(re.search(r":(\d+)", address)[1])
        finally:
            process.terminate()


def _iterate_workloads(context):
    for model, data in prepare_exports(context):
        yield model, Path(data, "test.src").read_text().splitlines()[:1000]


def measure_speed(model, lines, request_count=1000):
    startup_seconds = []
    for _ in range(3):
        start_time = time.perf_counter()
        with run_server(model) as (_, port):
            run_load_test(port, [build_request(lines[:1])], 1)
            startup_seconds.append(time.perf_counter() - start_time)
    print_row(f"`{model}`, server, start to first answer", statistics.median(startup_seconds), "s")

    generator = s2s_cli.load(model)
    with run_server(model) as (_, port):
        for name, (options, _) in SEARCHES.items():
            title, requests = f"`{model}`, {name}, server", [build_request([line], **options) for line in lines]
            run_load_test(port, requests, 20)
            line_cycle = itertools.cycle(lines)
            api_ms = 1000 * measure_median_seconds(
                lambda: generator.search([next(line_cycle)], **options), request_count
            )
            sequential = run_load_test(port, requests, request_count)
            concurrent = run_load_test(port, requests, 10 * request_count, client_count=64)
            print_row(f"{title}, one line", sequential.get_latency_ms(50), "ms", note=f"API {api_ms:.2f} ms")
            for label, result in (("1 client", sequential), ("64 clients", concurrent)):
                note = f"99th percentile {result.get_latency_ms(99):.1f} ms; {result.error_count} errors"
                print_row(f"{title}, {label}", result.rate, "requests/s", note=note)
            bulk = run_load_test(port, [build_request(lines, **options)], 3)
            rate = len(lines) / statistics.median(bulk.latencies)
            print_row(f"{title}, {len(lines):,} lines in a request", rate, "lines/s", note=f"{bulk.error_count} errors")


def measure_memory(model, lines, request_count=100_000):
    requests, results, megabytes = [build_request([line]) for line in lines], [], []
    with run_server(model) as (process, port):
        for _ in range(10):
            results.append(run_load_test(port, requests, request_count // 10, client_count=64))
            megabytes.append(process.memory_info().rss / 1e6)
    note = f"after each tenth: {', '.join(f'{size:.0f}' for size in megabytes)} MB"
    print_row(
        f"`{model}`, server, {request_count:,} requests",
        sum(result.error_count for result in results),
        "errors",
        note=note,
    )


def benchmark_server_speed(context):
    """The server's start-up, and its speed at 1 and 64 clients and in bulk."""
    for model, lines in _iterate_workloads(context):
        measure_speed(model, lines)


def benchmark_server_memory(context):
    """The server's errors and memory over 100,000 requests."""
    for model, lines in _iterate_workloads(context):
        measure_memory(model, lines)
