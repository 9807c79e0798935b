"""The live page. No request names a file: it names a run that was found, and a sample's number."""

from __future__ import annotations

import hashlib
import ipaddress
import math
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import orjson
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Route

from plait.monitor import page, views
from plait.monitor.folders import RunFolders
from plait.monitor.reading import WatchedRun
from plait.monitor.samples import samples_of

_POINTS = 1000
_HEADERS = {
    "Content-Security-Policy": f"{page.POLICY}; script-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; form-action 'self'; frame-ancestors 'none'",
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


def _as_json(content: Any) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


def _curves(run: WatchedRun, query: Any) -> Response:
    span = float(query.get("from", -math.inf)), float(query.get("to", math.inf))
    return _as_json(views.curves_of(run, _POINTS, *span))


def _samples(run: WatchedRun, query: Any) -> Response:
    samples = samples_of(run, query.get("split", ""))
    return _as_json(samples and samples.view())


def _picture(run: WatchedRun, query: Any) -> Response:
    sample, samples = int(query.get("sample", "")), samples_of(run, query.get("split", ""))
    found = samples and samples.picture(sample, query.get("large") == "1")
    return Response(found[0], media_type=found[1]) if found else Response(status_code=204)


def application(
    folders: RunFolders, token: str, *, names: Sequence[str] = (), is_public: bool = False
) -> Starlette:
    """With `is_public`, the server also answers to any address and to this machine's name."""
    lock, html, script = threading.Lock(), page.live_page(), page.script()
    names = ["localhost", *(name.lower() for name in names)]
    names += [socket.gethostname().lower()] if is_public else []
    # The cookie follows from the token, so it outlasts a restart with the same one. Browsers share
    # cookies between ports, so its name does too, and the token must be slow to guess from it.
    digest = hashlib.pbkdf2_hmac("sha256", token.encode(errors="replace"), b"plait", 50_000).hex()
    cookie, session = f"plait-{digest[:8]}", digest[8:]

    def refresh() -> None:
        with lock:
            folders.refresh()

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

    def index(request: Request) -> Response:
        refresh()
        with lock:
            return _as_json(views.index_of(folders))

    def of_a_run(path: str, answer: Callable[[WatchedRun, Any], Response]) -> Route:
        def respond(request: Request) -> Response:
            query = request.query_params
            try:
                with lock:
                    run = folders.runs.get(query.get("run", ""))
                    return answer(run, query) if run else _as_json(None)
            except ValueError:
                return PlainTextResponse("from, to and sample must be numbers.", 400)

        return Route(path, respond)

    # A long log is read while the server and the browser start.
    threading.Thread(target=refresh, name="plait-reader", daemon=True).start()
    routes = [
        Route("/", lambda _: HTMLResponse(html)),
        Route("/app.js", lambda _: Response(script, media_type="text/javascript")),
        Route("/runs.json", index),
        of_a_run("/curves.json", _curves),
        of_a_run("/details.json", lambda run, _: _as_json(views.details_of(run))),
        of_a_run("/samples.json", _samples),
        of_a_run("/picture", _picture),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
    )
