"""The page's files, served one by one or joined into a report."""

import base64
import hashlib
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

from plait.core.extras import missing
from plait.monitor.reading import WatchedRun

_ASSETS = Path(__file__).with_name("assets")
# app.js loads Plotly itself, once the rest of the page has been shown.
SCRIPTS = ("plotly.js", "elements.js", "charts.js", "panels.js", "app.js")
# Plotly sets styles of its own.
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
_REPORT_POINTS = 4000


def script(name: str) -> Path:
    if name != "plotly.js":
        return _ASSETS / name
    found = importlib.util.find_spec("plotly")  # Importing it would take longer than all the rest.
    if found is None or found.origin is None:
        raise missing("plotly", "monitor")
    return Path(found.origin).with_name("package_data") / "plotly.min.js"


def document(body: str = "page.html", head: str = "", end: str = "") -> str:
    style, content = ((_ASSETS / name).read_text("utf-8") for name in ("style.css", body))
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'{head}<title>Plait</title>\n<link rel="icon" href="data:,">\n<style>\n{style}</style>\n'
        f"</head>\n<body>\n{content}{end}</body>\n</html>\n"
    )


def live_page() -> str:
    return document(end="".join(f'<script src="{name}"></script>\n' for name in SCRIPTS[1:]))


def report(runs: Sequence[WatchedRun]) -> str:
    """One file that needs nothing else, and is not allowed to fetch anything."""
    data = json.dumps([run.view(_REPORT_POINTS) for run in runs], separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # No logged text can end the element.
    sources = [script(name).read_text("utf-8") for name in SCRIPTS]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in sources)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    policy = f"{POLICY}; script-src {allowed}"
    return document(
        head=f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n',
        end=f'<script type="application/json" id="data">{data}</script>\n'
        f'<script type="text/plain" id="plotly">{sources[0]}</script>\n'
        + "".join(f"<script>{source}</script>\n" for source in sources[1:]),
    )
