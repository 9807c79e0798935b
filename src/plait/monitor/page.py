"""The page's files, served one by one or joined into a report."""

import base64
import hashlib
import json
import time
from pathlib import Path
from typing import Any

from plait.monitor import views
from plait.monitor.folders import RunFolders
from plait.monitor.samples import samples_of
from plait.train.storage.run_folder import SPLITS

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = (
    *("elements", "tables", "scales", "charts", "curves", "runs", "results", "samples", "inside"),
    *("sources", "app"),
)
POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"
_REPORT_POINTS = 4000


def script() -> str:
    return "\n".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)


def document(body: str = "page.html", head: str = "", end: str = "") -> str:
    style, content = ((_ASSETS / name).read_text("utf-8") for name in ("style.css", body))
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'{head}<title>Plait</title>\n<link rel="icon" href="data:,">\n<style>\n{style}</style>\n'
        f"</head>\n<body>\n{content}{end}</body>\n</html>\n"
    )


def live_page() -> str:
    return document(end='<script src="app.js"></script>\n')


def report(folders: RunFolders) -> str:
    """One file that needs nothing else, and is not allowed to fetch anything."""
    content: dict[str, Any] = {**views.index_of(folders), "made": time.time()}
    for summary in content["runs"]:
        run = folders.runs[summary["name"]]
        lists = {split: samples_of(run, split) for split in SPLITS}
        summary["whole"] = {
            "curves": views.curves_of(run, _REPORT_POINTS),
            "details": views.details_of(run),
            "samples": {split: own.for_a_report() for split, own in lists.items() if own},
        }
    data = json.dumps(content, separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # No logged text can end the element.
    digest = base64.b64encode(hashlib.sha256((source := script()).encode()).digest()).decode()
    policy = f"{POLICY}; img-src data:; script-src 'sha256-{digest}'"
    return document(
        head=f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n',
        end=f'<script type="application/json" id="data">{data}</script>\n'
        f"<script>{source}</script>\n",
    )
