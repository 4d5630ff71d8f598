"""The ASGI application: its routes, the /generate endpoint, and the same-origin middleware."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import ipaddress
import logging
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...config.generation import SearchConfig, ServerLimits
from ...errors import UserError
from ..generator import Generator
from .batching import Batcher, Job, compute_costs, estimate_costs
from .requests import HttpError, RequestParser, check_limit, replace_flags_with_json_keys

CLIENT_TIMEOUT_SECONDS = 10  # for sending the headers, sending the body, or reading a chunk of the response
_MIN_UPLOAD_BYTES_PER_SECOND = 10_000
_RESPONSE_CHUNK_BYTES = 1 << 18
_DISCONNECT_WATCH_DELAY_SECONDS = 0.02  # most requests finish sooner, and so avoid the overhead of a watcher task
_MAX_ERROR_CHARACTERS = 600
_MAX_SMALL_REQUEST_COST = 10_000  # about 30 sentences
_MAX_SMALL_HYPOTHESIS_COST = 1000  # decoding steps are sequential, so a long hypothesis is slow relative to its cost
_MAX_INLINE_CHARACTERS = 2000  # longer requests are tokenized on a worker thread, to keep the event loop responsive


def build_app(generator: Generator, model_name: str, endpoint: GenerateEndpoint) -> Starlette:
    """Route /generate to `endpoint`, and describe `generator` under `model_name` at /health."""
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    page_headers = {"Content-Security-Policy": _build_security_policy(page), "X-Content-Type-Options": "nosniff"}
    config = endpoint.parser.default_config
    metadata = {
        "model": {
            "name": model_name,
            "precision": generator.precision,
            "language_model": generator.processor.lm,
            "attention": generator.backend.has_attention,
            "tags": sorted(generator.processor.source.tags),
        },
        "search": {
            "kind": "sample" if config.sample else "greedy" if config.greedy else "beam",
            "width": config.beam_size,
        },
        "limits": asdict(endpoint.limits),
    }

    async def get_page(_: Request) -> Response:
        return HTMLResponse(page, headers=page_headers)

    async def get_health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "queue": endpoint.request_limiter.active_count, **metadata})

    routes = [Route("/", get_page)]
    for suffix in ("", "/"):
        routes += [Route(f"/generate{suffix}", endpoint, methods=["POST"]), Route(f"/health{suffix}", get_health)]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _handle_routing_error})
    app.router.redirect_slashes = False  # behind a proxy, the public scheme, host and path prefix are unknown
    return app


async def _handle_routing_error(_: Request, error: Any) -> Response:
    message = f"{error.detail}. The routes are POST /generate, GET /health and GET /."
    response = _build_error_response(error.status_code, message)
    response.headers.update(error.headers or {})
    return response


def _build_error_response(status_code: int, message: str) -> Response:
    if len(message) > _MAX_ERROR_CHARACTERS:  # it quotes a long value from the request
        message = f"{message[: _MAX_ERROR_CHARACTERS // 2]} ... {message[-_MAX_ERROR_CHARACTERS // 2 :]}"
    return JSONResponse({"error": message}, status_code, {"Retry-After": "1"} if status_code == 503 else None)


def _build_security_policy(page: str) -> str:
    """Return a Content-Security-Policy that allows only the inline script and style of `page`, and this origin."""
    directives = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "form-action 'none'"]
    for tag, content in re.findall(r"<(script|style)\b[^>]*>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        directives.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join([*directives, "frame-ancestors 'none'"])


class GenerateEndpoint:
    """POST /generate. Large requests have a separate batcher, because one of their lines may take seconds."""

    def __init__(self, generator: Generator, parser: RequestParser) -> None:
        self.parser, self.limits = parser, parser.limits
        self.request_limiter = _ConcurrencyLimiter(self.limits.max_queue, "requests (--max-queue)")
        self._large_request_limiter = _ConcurrencyLimiter(
            max(1, self.limits.max_queue // 2), "large requests (half of --max-queue)"
        )
        self._small_batcher, self._large_batcher = Batcher(generator), Batcher(generator)
        self._encoder, self._cost_executor = generator.inputs, ThreadPoolExecutor(1, "s2s-cost")
        self._protector = generator.spans

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _HttpExchange(scope, receive, send)
        try:
            with self.request_limiter:
                lines, config = self.parser.parse_body(await exchange.read_body(self.limits))
                records = await self._decode_lines(lines, config, exchange)
                await exchange.send_json(b'{"results":[%b]}' % b",".join(records))
        except ClientDisconnect:
            pass
        except UserError as error:
            status_code = error.status_code if isinstance(error, HttpError) else 400
            await exchange.send_error(status_code, replace_flags_with_json_keys(str(error)))
        except Exception:
            logging.getLogger("uvicorn.error").exception("POST /generate failed.")
            await exchange.send_error(500, "Decoding failed. The traceback is in the server's log.")

    async def _decode_lines(self, lines: list[str], config: SearchConfig, exchange: _HttpExchange) -> list[bytes]:
        """Return a JSON record for each of `lines`, unless the client of `exchange` disconnects first."""
        costs = await self._get_costs(lines, config, exchange)
        hint = "Send fewer or shorter lines, reduce --beam, --samples or --max-length, or disable --attention."
        check_limit(self.limits, "max_work", sum(costs), "The estimated work is {} tokens", hint)
        job = Job(lines, config, costs)
        if _is_small_request(costs, config):
            return await exchange.wait_while_connected(self._small_batcher.submit_job(job))
        with self._large_request_limiter:
            return await exchange.wait_while_connected(self._large_batcher.submit_job(job))

    async def _get_costs(self, lines: list[str], config: SearchConfig, exchange: _HttpExchange) -> list[int]:
        """Return the cost of each of `lines`. An upper bound suffices if it shows that the request is small."""

        def mask_spans() -> list[str]:  # a sentence that exceeds the token limit may fit once its spans are masked
            return [line.text for line in self._protector.mask_lines(lines, config)]

        if len(lines) + sum(map(len, lines)) > _MAX_INLINE_CHARACTERS:
            with self._large_request_limiter:
                future = self._cost_executor.submit(lambda: compute_costs(mask_spans(), config, self._encoder))
                return await exchange.wait_while_connected(asyncio.wrap_future(future))
        masked_lines = mask_spans()
        costs = estimate_costs(masked_lines, config, self._encoder)
        if _is_small_request(costs, config) and sum(costs) <= self.limits.max_work:
            return costs
        return compute_costs(masked_lines, config, self._encoder)


def _is_small_request(costs: list[int], config: SearchConfig) -> bool:
    max_line_cost = _MAX_SMALL_HYPOTHESIS_COST * config.beam_size * config.samples
    return sum(costs) <= _MAX_SMALL_REQUEST_COST and max(costs, default=0) <= max_line_cost


class _ConcurrencyLimiter:
    """A context manager that admits `capacity` requests at a time, and raises HTTP 503 for any more."""

    def __init__(self, capacity: int, description: str) -> None:
        self.capacity, self.description, self.active_count = capacity, description, 0

    def __enter__(self) -> None:
        if self.active_count >= self.capacity:
            raise HttpError(503, f"The queue is full, with {self.capacity:,} {self.description}. Retry later.")
        self.active_count += 1

    def __exit__(self, *_: object) -> None:
        self.active_count -= 1


class _HttpExchange:
    """One request and its response. The client may send an oversized body, stall, or disconnect."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._has_more_body = True

    async def read_body(self, limits: ServerLimits) -> bytes:
        """Return the request body. Raise HttpError if it exceeds `limits.max_body` or times out."""
        content_length = int(HTTPConnection(self._scope).headers.get("content-length", 0))  # absent if chunked
        body, deadline = bytearray(), asyncio.get_running_loop().time() + CLIENT_TIMEOUT_SECONDS
        while True:
            size = max(content_length, len(body))
            check_limit(limits, "max_body", size, "The body has at least {} bytes", "Send fewer lines per request.")
            if not self._has_more_body:
                return bytes(body)
            try:
                async with asyncio.timeout_at(deadline + len(body) / _MIN_UPLOAD_BYTES_PER_SECOND):
                    body += await self._read_chunk()
            except TimeoutError:
                self._has_more_body = False
                raise HttpError(408, f"The request body timed out after {len(body):,} bytes.") from None

    async def wait_while_connected[T](self, future: asyncio.Future[T]) -> T:
        """Return the result of `future`. If the client disconnects first, cancel it and raise ClientDisconnect."""
        watcher: asyncio.Task[None] | None = None

        async def cancel_on_disconnect() -> None:
            await self._receive()  # the body has been read, so the only remaining message is http.disconnect
            future.cancel()

        def start_watcher() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(cancel_on_disconnect())

        timer = asyncio.get_running_loop().call_later(_DISCONNECT_WATCH_DELAY_SECONDS, start_watcher)
        try:
            return await future
        except asyncio.CancelledError:
            if watcher and watcher.done():
                raise ClientDisconnect from None
            raise
        finally:
            timer.cancel()
            if watcher:
                watcher.cancel()

    async def send_json(self, body: bytes) -> None:
        """Send `body` with status 200, in chunks, so that the client timeout applies to each chunk separately."""
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(body), _RESPONSE_CHUNK_BYTES):
            end = start + _RESPONSE_CHUNK_BYTES
            await self._send_chunk(body[start:end], has_more=end < len(body))

    async def send_error(self, status_code: int, message: str) -> None:
        """Send `message` as JSON with `status_code`, and discard the unread part of the request body."""
        response = _build_error_response(status_code, message)
        await self._send({"type": "http.response.start", "status": status_code, "headers": response.raw_headers})
        await self._send_chunk(bytes(response.body), has_more=True)
        # If the connection closed during an upload, the client would get a broken pipe instead of this response.
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                while self._has_more_body:
                    await self._read_chunk()
        await self._send_chunk(b"", has_more=False)

    async def _read_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._has_more_body = message.get("more_body", False)
        return message.get("body", b"")

    async def _send_chunk(self, chunk: bytes, has_more: bool) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": has_more})


class SameOriginMiddleware:
    """Rejects cross-origin POST requests and unknown Host headers with HTTP 403.

    Binding to loopback does not stop web pages: any page can POST to 127.0.0.1, and with DNS rebinding it can also
    read the responses.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] | None) -> None:
        """`allowed_hosts` are accepted in addition to localhost and IP addresses. None accepts every hostname."""
        self._app, self._allowed_hosts = app, allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if reason := self._get_rejection_reason(scope["method"], dict(scope["headers"])):
            await _HttpExchange(scope, receive, send).send_error(403, reason)
        else:
            await self._app(scope, receive, send)

    def _get_rejection_reason(self, method: str, headers: dict[bytes, bytes]) -> str | None:
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        hostname = normalize_hostname(host.decode("latin-1"))
        if self._allowed_hosts is not None and hostname not in self._allowed_hosts and _is_rebindable(hostname):
            return f"Host {hostname!r} is not allowed. If you control it, start the server with --allow-host NAME."
        if method in ("GET", "HEAD") or origin is None:  # only browsers send Origin
            return None
        # A proxy may rewrite Host, so the browser's Sec-Fetch-Site header is accepted too.
        if headers.get(b"sec-fetch-site") == b"same-origin" or origin.partition(b"://")[2] == host:
            return None
        return f"Cross-origin requests are not allowed, and Origin is {origin.decode('latin-1')!r}."


@functools.lru_cache(64)
def normalize_hostname(host: str) -> str:
    """Return `host` in lowercase, without a scheme, a port, a trailing dot, or the brackets of an IPv6 address."""
    return re.sub(r"^\w+://|:\d*/?$|/$", "", host.lower()).strip("[]").removesuffix(".")


@functools.lru_cache(64)
def _is_rebindable(hostname: str) -> bool:
    """Return whether a third party's DNS server could resolve `hostname`. Browsers never send an empty one."""
    try:
        ipaddress.ip_address(hostname)
    except ValueError:
        return hostname not in ("", "localhost") and not hostname.endswith(".localhost")
    return False
