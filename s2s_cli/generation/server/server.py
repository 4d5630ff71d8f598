"""Bind a socket, accept a bounded number of connections on it, and shut down gracefully."""

import asyncio
import errno
import functools
import gc
import ipaddress
import os
import signal
import socket
import sys
import time
from types import FrameType
from typing import Any, override

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from ...config.generation import AddressConfig
from ...errors import UserError
from ...progress import Listener, format_count
from ...system import get_stop_signals, preserve_signal_handlers
from ..generator import Generator
from .app import (
    CLIENT_TIMEOUT_SECONDS,
    GenerateEndpoint,
    SameOriginMiddleware,
    build_app,
    normalize_hostname,
)
from .requests import RequestParser

_LISTEN_BACKLOG = 2048
_EXTRA_CONNECTION_COUNT = 512  # allowed beyond --max-queue, for keep-alive, health checks and 503 responses
_RESERVED_DESCRIPTOR_COUNT = 64  # for imports, lexicons and the inference runtime
_EVICTION_TIMEOUT_SECONDS = 0.5  # replaces CLIENT_TIMEOUT_SECONDS for reads while the server is at its connection limit
_POLL_INTERVAL_SECONDS = 0.05


def bind_socket(address: AddressConfig) -> socket.socket:
    """Return a socket that listens on `address`. Connections wait in its backlog until the server runs."""
    host, port = address.host.strip("[]"), address.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket_address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    except OSError, UnicodeError:
        raise UserError(
            f"Cannot resolve --host {host}. Use an address such as 127.0.0.1, and set the port with --port."
        ) from None
    is_dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        server_socket = socket.create_server(
            socket_address, family=family, backlog=_LISTEN_BACKLOG, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"--port {port} is in use. Choose another, or use --port 0 for any free port.") from None
        reason = os.strerror(error.errno) if error.errno else error
        raise UserError(f"Cannot listen on --host {host} --port {port}: {reason}.") from None
    # Connections inherit this option. Without it, Nagle's algorithm delays each response body by 40 ms.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def get_allowed_hosts(address: AddressConfig, server_socket: socket.socket) -> set[str] | None:
    """Return the hostnames of `address`, or None for any if `server_socket` is public and --allow-host is unset."""
    if address.allow_host or _is_loopback(server_socket):
        return {normalize_hostname(host) for host in (address.host, *address.allow_host)}
    return None


def _is_loopback(server_socket: socket.socket) -> bool:
    return ipaddress.ip_address(server_socket.getsockname()[0]).is_loopback


def _get_connection_limit(max_queue: int) -> int:
    """Return a connection count that covers `max_queue` requests, as far as the file descriptor limit allows."""
    connection_limit = max_queue + _EXTRA_CONNECTION_COUNT
    if sys.platform != "win32" and (descriptor_limit := os.sysconf("SC_OPEN_MAX")) > 0:
        return min(connection_limit, max(descriptor_limit - _RESERVED_DESCRIPTOR_COUNT, descriptor_limit // 2))
    return connection_limit


class _HttpConnection(H11Protocol):
    """Adds the header and write timeouts that uvicorn lacks. Its h11 parser, unlike httptools, limits header size."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reset_timer()

    def abort_if_stalled(self, is_server_full: bool) -> None:
        """Abort if the client has timed out. `is_server_full` shortens the timeout for headers and request bodies."""
        if self.transport.get_write_buffer_size():
            timeout: float = CLIENT_TIMEOUT_SECONDS
        elif not self._has_active_request():
            timeout = _EVICTION_TIMEOUT_SECONDS if is_server_full else CLIENT_TIMEOUT_SECONDS
        elif is_server_full and self.cycle.more_body:
            timeout = _EVICTION_TIMEOUT_SECONDS
        else:
            return  # the request is being decoded, or the application's body timeout applies
        if time.monotonic() - self._timer_start > timeout:
            self.transport.abort()  # close() would wait indefinitely to flush the write buffer

    @override
    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_active_request() and not self.flow.write_paused:  # header and write timeouts are not extended
            self._reset_timer()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._reset_timer()

    @override
    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._reset_timer()

    def _has_active_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _reset_timer(self) -> None:
        self._timer_start = time.monotonic()


class Server(uvicorn.Server):
    """Runs its own accept loop, because asyncio's accepts connections until the file descriptors are exhausted."""

    def __init__(
        self,
        generator: Generator,
        model_name: str,
        parser: RequestParser,
        allowed_hosts: set[str] | None,
        listener: Listener,
    ) -> None:
        generator.decode([], parser.default_config)  # fail at startup if the model does not support the defaults
        endpoint = GenerateEndpoint(generator, parser)
        config = uvicorn.Config(
            SameOriginMiddleware(build_app(generator, model_name, endpoint), allowed_hosts),
            http=_HttpConnection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)
        self._request_limiter, self._listener = endpoint.request_limiter, listener
        self._connection_limit = _get_connection_limit(parser.limits.max_queue)
        self._accept_tasks: list[asyncio.Task[None]] = []
        self._setup_tasks: set[asyncio.Task[Any]] = set()  # one for each accepted socket that has no transport yet

    def run_until_signal(self, server_socket: socket.socket) -> None:
        """Serve on `server_socket` until a stop signal arrives and the accepted requests have finished."""
        # Scanning the imported modules makes a full garbage collection block all requests for 0.1 s. With those
        # frozen it is fast enough to run often, which keeps memory use constant.
        gc.freeze()
        gc.set_threshold(10_000, 2, 2)
        with preserve_signal_handlers(get_stop_signals()):
            for signal_number in get_stop_signals():
                signal.signal(signal_number, self.handle_exit)
            host, port = server_socket.getsockname()[:2]
            self._listener.note(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port} (Ctrl-C stops)")
            if not _is_loopback(server_socket):
                self._listener.note(f"--host {host} accepts connections from other machines, without authentication.")
            self.run([server_socket])

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._accept_tasks = [asyncio.create_task(self._accept_connections(bound)) for bound in sockets or []]

    @override
    async def on_tick(self, counter: int) -> bool:
        self._abort_stalled_connections(is_server_full=False)
        return await super().on_tick(counter)

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C terminates the process immediately

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accept_tasks:
            task.cancel()
        await asyncio.gather(*self._accept_tasks, *self._setup_tasks, return_exceptions=True)
        if request_count := self._request_limiter.active_count:
            self._listener.note(f"Finishing {format_count(request_count, 'request')}. Ctrl-C stops immediately.")
        shutdown_task = asyncio.create_task(super().shutdown(sockets))
        while not shutdown_task.done():  # uvicorn waits for every connection to close, and no longer calls on_tick
            self._abort_stalled_connections(is_server_full=False)
            await asyncio.wait([shutdown_task], timeout=_POLL_INTERVAL_SECONDS)
        await shutdown_task

    async def _accept_connections(self, server_socket: socket.socket) -> None:
        """Accept from `server_socket` until cancelled. At the connection limit, new clients wait in its backlog."""
        loop = asyncio.get_running_loop()
        create_protocol = functools.partial(_HttpConnection, self.config, self.server_state, self.lifespan.state)
        server_socket.setblocking(False)
        while True:
            while len(self.server_state.connections) + len(self._setup_tasks) >= self._connection_limit:
                await self._evict_connections()
            try:
                client_socket, _ = await loop.sock_accept(server_socket)
            except ConnectionError:  # the client disconnected while in the backlog
                continue
            except OSError:  # descriptors or kernel buffers ran out below the connection limit
                await self._evict_connections()
                continue
            setup_task = asyncio.create_task(loop.connect_accepted_socket(create_protocol, client_socket))
            self._setup_tasks.add(setup_task)
            setup_task.add_done_callback(self._setup_tasks.discard)

    async def _evict_connections(self) -> None:
        self._abort_stalled_connections(is_server_full=True)
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _abort_stalled_connections(self, is_server_full: bool) -> None:
        for connection in list(self.server_state.connections):
            assert isinstance(connection, _HttpConnection)
            connection.abort_if_stalled(is_server_full)
