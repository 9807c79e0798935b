"""The live page. No request names a file: the runs are fixed when the server starts."""

from __future__ import annotations

import ipaddress
import math
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Route

from plait.monitor import page
from plait.monitor.reading import WatchedRun

_POINTS = 1000
_HEADERS = {
    "Content-Security-Policy": f"{page.POLICY}; script-src 'self'; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_our_name(header: str, names: Sequence[str], is_public: bool) -> bool:
    """Checks the Host header: another site could point its name here, and then read the page."""
    with suppress(ValueError):
        name = urlsplit(f"//{header}").hostname or ""
        return "@" not in header and (
            name in names or ipaddress.ip_address(name).is_loopback or is_public
        )
    return False


def _is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode(errors="replace"))


def application(
    runs: Sequence[WatchedRun], token: str, *, names: Sequence[str] = (), is_public: bool = False
) -> Starlette:
    """With `is_public`, the server also answers to any address and to this machine's name."""
    lock, html = threading.Lock(), page.live_page()
    names = ["localhost", *(name.lower() for name in names)]
    names += [socket.gethostname().lower()] if is_public else []
    # Browsers share cookies between ports, so each server's cookie has a name of its own.
    cookie, session = f"plait-{secrets.token_hex(4)}", secrets.token_hex(32)

    def refresh() -> None:
        with lock:
            for run in runs:
                run.refresh()

    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response: Response
        if not is_our_name(request.headers.get("host", ""), names, is_public):
            response = PlainTextResponse("This host name is not known here; see --allow-host.", 400)
        elif _is_same(request.query_params.get("token", ""), token):
            response = RedirectResponse(".", 303)
            response.set_cookie(cookie, session, httponly=True, samesite="lax")
        elif not _is_same(request.cookies.get(cookie, ""), session):
            response = HTMLResponse(page.document("token.html"), 401)
        else:
            response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    def views(request: Request) -> Response:
        query = request.query_params
        try:
            known = [int(version) for version in query.getlist("known")]
            span = float(query.get("from", -math.inf)), float(query.get("to", math.inf))
        except ValueError:
            return PlainTextResponse("known, from and to must be numbers.", 400)
        refresh()
        with lock:
            versions = known if len(known) == len(runs) else [0] * len(runs)
            pairs = zip(runs, versions, strict=True)
            return JSONResponse([run.view(_POINTS, version, *span) for run, version in pairs])

    def script_route(name: str) -> Route:
        # Sent in one piece: a streamed file would wait for the log reader's GIL at every chunk.
        source = page.script(name).read_bytes()
        return Route(f"/{name}", lambda _: Response(source, media_type="text/javascript"))

    # A long log is read while the server and the browser start.
    threading.Thread(target=refresh, name="plait-reader", daemon=True).start()
    routes = [Route("/", lambda _: HTMLResponse(html)), Route("/runs.json", views)]
    return Starlette(
        routes=[*routes, *map(script_route, page.SCRIPTS)],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
    )
