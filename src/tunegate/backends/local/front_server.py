"""The reverse proxy at a port: `python -m tunegate.backends.local.front_server PORT HOST [CERTIFICATE KEY]`.

A route changes with no restart, and requests in flight stay with their release. tunegate's own requests come to a
second port on loopback, where they need no key and are not counted.
"""

import asyncio
import logging
import resource
import socket
import ssl
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from tunegate.backends.local import front_messages as messages
from tunegate.backends.local import front_metrics as metrics
from tunegate.backends.local.front_capture import CAPTURED_PATHS, MOST_ANSWER_BYTES, CaptureWriter
from tunegate.backends.local.front_messages import Refusal
from tunegate.core.records import write_text
from tunegate.engines.client.completions import OWN_REQUEST
from tunegate.store.routes import IN_FLIGHT_PATH, OWN_PORT_FILE, Route, ServedAdapter, key_digest, routes_at

LOOPBACK = "127.0.0.1"
HOLD_SECONDS = 300
STALL_SECONDS = 30
IDLE_SECONDS = 75
HEALTH_SECONDS = 5
MOST_BODY_BYTES = 16 << 20
MOST_OPEN_REQUESTS = 2048
LOOK_SECONDS = 1
# uvicorn closes a connection that has been idle for five seconds, and one must not be used just then.
KEPT_SECONDS = 2
HUNG_UP = 499


class Proxy:
    def __init__(self, port: int, host: str, own_port: int, session: aiohttp.ClientSession) -> None:
        self._port = port
        self._is_on_loopback = ip_address(host).is_loopback
        self._own_port = own_port
        self._session = session
        self._routes: dict[str, Route] = {}
        self._in_flight: Counter[str] = Counter()
        self._open: Counter[str] = Counter()
        self._loading = asyncio.Lock()
        self._captures = CaptureWriter(port)

    def read_routes(self) -> None:
        """If a route cannot be read, the last one still holds."""
        found = {name: route or self._routes.get(name) for name, route in routes_at(self._port).items()}
        self._routes = {name: route for name, route in found.items() if route}

    def _is_own(self, request: web.Request) -> bool:
        return bool(request.get_extra_info("sockname", ())[:2] == (LOOPBACK, self._own_port))

    def _admitted(self, request: web.Request) -> dict[str, Route]:
        """Return the routes that the request may use."""
        if self._is_own(request):
            return self._routes
        digest = key_digest(messages.presented_key(request))
        return {
            name: route
            for name, route in self._routes.items()
            if route.access.opens_to(digest) or (self._is_on_loopback and not route.access.key_variable)
        }

    def _required(self, request: web.Request) -> dict[str, Route]:
        if not (admitted := self._admitted(request)):
            raise Refusal(401, "This needs a valid key, as `Authorization: Bearer KEY`.")
        return admitted

    def _choose(self, admitted: dict[str, Route], model: str | None) -> str:
        if model in admitted or (not model and len(admitted) == 1):
            return model or next(iter(admitted))
        # The user may have given vLLM another name for the model.
        if name := next((n for n, route in admitted.items() if model == route.model and not route.adapter), None):
            return name
        if model in self._routes and not any(route.access.key_variable for route in admitted.values()):
            raise Refusal(401, "This model needs a valid key, as `Authorization: Bearer KEY`.")
        problem = f"There is no model {model[:100]!r} here." if model else "The request names no `model`."
        raise Refusal(404 if model else 400, f"{problem} Use one of: {', '.join(admitted)}.")

    async def in_flight(self, request: web.Request) -> web.Response:
        if not self._is_own(request):
            raise web.HTTPNotFound
        self.read_routes()
        return web.json_response(+self._in_flight)

    async def _engine_page(self, route: Route, path: str) -> bytes | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            url = f"http://{LOOPBACK}:{route.server_port or 0}{path}"
            async with asyncio.timeout(HEALTH_SECONDS), self._session.get(url, raise_for_status=True) as reply:
                return await reply.read()
        return None

    async def health(self, request: web.Request) -> web.Response:
        """Say whether the servers are up: those of the key's pipelines, or without one those of all."""
        by_server = {route.server_port: route for route in (self._admitted(request) or self._routes).values()}
        pages = await asyncio.gather(*(self._engine_page(route, "/health") for route in by_server.values()))
        if None in pages or not pages:
            raise Refusal(503, "A model's server is starting, or does not answer.")
        return web.json_response({"status": "ok"})

    async def models(self, request: web.Request) -> web.Response:
        admitted = self._required(request)
        cards = {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "tunegate", "release": route.run_id}
            for name, route in admitted.items()
        }
        if model := request.match_info.get("model"):
            return web.json_response(cards[self._choose(admitted, model)])
        return web.json_response({"object": "list", "data": list(cards.values())})

    async def metrics(self, request: web.Request) -> web.Response:
        admitted = self._required(request)
        # The engine's own metrics would tell of the other pipelines, if it is shared.
        own = [route for route in admitted.values() if not route.adapter and len(admitted) == 1]
        engine = await self._engine_page(own[0], "/metrics") if own else None
        return web.Response(body=metrics.exposition(admitted) + (engine or b""), content_type="text/plain")

    async def preflight(self, request: web.Request) -> web.StreamResponse:
        """Let an engine say which web pages may call it. A browser sends no key with that question."""
        for route in self._routes.values():
            with suppress(aiohttp.ClientError):
                async with self._send(request, route, b"") as reply:
                    headers = {key: text for key, text in reply.headers.items() if key.lower().startswith("access-")}
                    return web.Response(status=reply.status, headers=headers)
        raise Refusal(503, "No model's server answers.")

    async def forward(self, request: web.Request) -> web.StreamResponse:
        self._required(request)
        body = messages.parse_body(await _read_body(request))
        name = self._choose(self._required(request), body.get("model"))
        if self._is_own(request):
            return await self._answer(request, name, body, _nothing)
        started = time.monotonic()
        status = HUNG_UP
        self._open[name] += 1
        try:
            if self._open[name] > MOST_OPEN_REQUESTS:
                raise Refusal(429, f"More than {MOST_OPEN_REQUESTS} requests for this model are open.")
            with metrics.OPEN.labels(name).track_inprogress():
                response = await self._answer(
                    request, name, body, lambda: metrics.FIRST_EVENT.labels(name).observe(time.monotonic() - started)
                )
            status = response.status
            return response
        except Refusal as refusal:
            status = refusal.response.status
            raise
        finally:
            self._open[name] -= 1
            metrics.REQUESTS.labels(name, request.path, status).inc()
            metrics.DURATION.labels(name).observe(time.monotonic() - started)

    async def _answer(
        self, request: web.Request, name: str, body: dict[str, Any], on_first_event: Callable[[], None]
    ) -> web.StreamResponse:
        """Relay the request. It waits while its server starts, and is never sent twice to one that took it."""
        deadline = time.monotonic() + HOLD_SECONDS
        while route := self._routes.get(name):
            self._in_flight[route.run_id] += 1
            try:
                if route.server_port:
                    return await self._relay(request, name, route, body, on_first_event)
            except aiohttp.ClientConnectorError:
                pass
            except aiohttp.ClientError:
                raise Refusal(502, "The model's server broke off. See `tunegate status`.") from None
            finally:
                self._in_flight[route.run_id] -= 1
            if time.monotonic() > deadline:
                raise Refusal(503, "The model is still loading. See `tunegate status`.")
            await asyncio.sleep(0.1)
        raise Refusal(404, f"The model {name!r} is no longer served.")

    def _send(self, request: web.Request, route: Route, content: bytes) -> Any:
        headers = {name: request.headers[name] for name in messages.PASSED_HEADERS if name in request.headers}
        url = f"http://{LOOPBACK}:{route.server_port or 0}{request.path}"
        headers["Content-Type"] = "application/json"
        return self._session.request(request.method, url, headers=headers, data=content, allow_redirects=False)

    async def _relay(
        self, request: web.Request, name: str, route: Route, body: dict[str, Any], on_first_event: Callable[[], None]
    ) -> web.StreamResponse:
        content = messages.for_engine(request.path, body, route)
        reply = await self._send(request, route, content)
        if reply.status == 404 and route.adapter:
            reply.close()
            await self._load_again(route, route.adapter)
            reply = await self._send(request, route, content)
        is_kept = route.access.captures and reply.status == 200 and request.path in CAPTURED_PATHS
        is_own = self._is_own(request) or request.headers.get("User-Agent") == OWN_REQUEST
        kept = bytearray() if is_kept and not is_own else None
        try:
            async with reply:
                return await _pass_back(request, reply, name, route, kept, on_first_event)
        finally:  # A client may hang up as soon as it has the last event.
            if kept:
                self._captures.add(name, route.run_id, body, bytes(kept))

    async def _load_again(self, route: Route, adapter: ServedAdapter) -> None:
        """Give a restarted server the adapter that it has forgotten."""
        async with self._loading:
            if f'"{route.model}"'.encode() in (await self._engine_page(route, "/v1/models") or b""):
                return
            if not await asyncio.to_thread(_is_unchanged, adapter):
                raise Refusal(503, "The adapter's files changed after they were validated. Run the pipeline again.")
            url = f"http://{LOOPBACK}:{route.server_port}/v1/load_lora_adapter"
            async with self._session.post(url, json={"lora_name": route.model, "lora_path": str(adapter.folder)}):
                pass


async def _pass_back(
    request: web.Request,
    reply: aiohttp.ClientResponse,
    name: str,
    route: Route,
    kept: bytearray | None,
    on_first_event: Callable[[], None],
) -> web.StreamResponse:
    """Give the client the engine's answer, under the pipeline's name. `kept` gets a copy."""
    rename = messages.renaming(route.model, name)
    headers = [pair for pair in reply.headers.items() if pair[0].lower() not in messages.DROPPED_HEADERS]
    headers.append((messages.RELEASE_HEADER, route.run_id))

    def passed(content: bytes) -> bytes:
        if kept is not None and len(kept) <= MOST_ANSWER_BYTES:
            kept.extend(content)
        return rename(content)

    if reply.content_type != "text/event-stream":
        return web.Response(body=passed(await reply.read()), status=reply.status, headers=headers)
    response = web.StreamResponse(status=reply.status, headers=headers)
    with suppress(aiohttp.ClientError, ConnectionError, TimeoutError):
        await response.prepare(request)
        rest = b""
        async for chunk in reply.content.iter_any():
            lines, end, rest = (rest + chunk).rpartition(b"\n")
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(passed(lines + end))
            on_first_event()
            on_first_event = _nothing
        await response.write(passed(rest))
        return response
    if request.transport:  # An answer that was cut short must not end as a whole one does.
        request.transport.abort()
    return response


def _nothing() -> None:
    pass


def _is_unchanged(adapter: ServedAdapter) -> bool:
    from tunegate.model.storage.digest import folder_digest  # The proxy starts sooner without it.

    return folder_digest(adapter.folder) == adapter.digest


async def _read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, request.content_length or 0)
    try:
        async with asyncio.timeout(IDLE_SECONDS):
            return await request.read()
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {IDLE_SECONDS} seconds.") from None


@web.middleware
async def _with_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return refusal.response
    except web.HTTPRequestEntityTooLarge:
        return Refusal(413, f"A body may have {MOST_BODY_BYTES >> 20} MiB.").response
    except web.HTTPClientError as error:
        return Refusal(error.status, f"{request.method} {request.path[:100]} is not served.").response


def _application(proxy: Proxy) -> web.Application:
    app = web.Application(middlewares=[_with_refusals], client_max_size=MOST_BODY_BYTES)
    pages = {"/health": proxy.health, "/ping": proxy.health, "/metrics": proxy.metrics, IN_FLIGHT_PATH: proxy.in_flight}
    pages |= {"/v1/models": proxy.models, "/v1/models/{model}": proxy.models}
    app.add_routes(web.get(path, handler) for path, handler in pages.items())
    app.add_routes(web.post(path, proxy.forward) for path in messages.PASSED_PATHS)
    app.add_routes(web.options(path, proxy.preflight) for path in messages.PASSED_PATHS)
    return app


class Certificate:
    """Gives each connection the certificate that was last renewed, if that one can be used."""

    def __init__(self, *paths: str) -> None:
        self._paths = paths
        self._changed = self._times()
        self.context = self._newest = self._load()
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._newest)

    def _times(self) -> list[int]:
        return [Path(path).stat().st_mtime_ns for path in self._paths]

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self._paths[0], self._paths[1], password="")
        return context

    def renew(self) -> None:
        with suppress(OSError):
            if (changed := self._times()) != self._changed:
                self._newest = self._load()
                self._changed = changed


def _logger() -> logging.Logger:
    """aiohttp would log the line at which a request is malformed, which may hold a key."""
    logger = logging.getLogger("proxy")
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
    return logger


async def serve(port: int, host: str, certificate: Certificate | None) -> None:
    own = socket.create_server((LOOPBACK, 0))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEPT_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    ) as session:
        proxy = Proxy(port, host, own.getsockname()[1], session)
        proxy.read_routes()
        runner = web.AppRunner(
            _application(proxy),
            handler_cancellation=True,  # The engine stops generating for a client that has gone.
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_logger(),
        )
        await runner.setup()
        context = certificate.context if certificate else None
        await web.TCPSite(runner, host, port, ssl_context=context, backlog=socket.SOMAXCONN).start()
        await web.SockSite(runner, own).start()
        write_text(Path(OWN_PORT_FILE), str(own.getsockname()[1]))
        while True:  # A run may be killed between writing a route and saying so.
            await asyncio.sleep(LOOK_SECONDS)
            proxy.read_routes()
            if certificate:
                certificate.renew()


def main() -> None:
    port, host, *tls = sys.argv[1:]
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(serve(int(port), host, Certificate(*tls) if tls else None))


if __name__ == "__main__":
    main()
