import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from plait.monitor.reading import WatchedRun


def write_events(folder, *events, tail=""):
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"time": 1000.0 + n} | event) + "\n" for n, event in enumerate(events))
    with (folder / "events.jsonl").open("a") as file:
        file.write("".join(lines) + tail)
    return folder


def opened(folder):
    run = WatchedRun(folder.resolve(), folder.name)
    run.refresh()
    return run


def latest(run, kind, name=""):
    """Of the test split, if there is one."""
    keys = ((kind, name, split) for split in ("test", "validation", ""))
    return run.histories[next(key for key in keys if key in run.histories)][-1]


@contextmanager
def started(*arguments, **environment):
    """A command that serves a monitor, and the address that it prints."""
    words = [sys.executable, "-m", "plait", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, env=os.environ | environment, **pipes) as process:
        try:
            found = (re.match(r"monitor at (\S+)", line) for line in process.stdout)
            yield process, next(filter(None, found))[1]
        finally:
            process.kill()


@contextmanager
def browser_page(**options):
    """It fails on leaving if the console got an error, other than for a server that has gone."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need Chromium, such as Debian's package chromium"
    with sync_playwright() as playwright:
        browser, errors = playwright.chromium.launch(executable_path=path), []
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        page.set_default_timeout(60_000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    errors = [x for x in errors if not re.search(r"net::ERR_|status of 401", str(x))]
    assert not errors, errors


@contextmanager
def watching(*folders, **options):
    """The page of a new monitor."""
    with started("monitor", *folders, "--port", 0) as (_, address), browser_page(**options) as page:
        page.goto(address)
        yield page
        page.goto("about:blank")


def until(page, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(100)


def curves(page, chart):
    """What a chart draws, by label."""
    plot = page.locator(f'[data-chart="{chart}"] .plot')
    return {curve["label"]: curve for curve in plot.evaluate("plot => plot.chart.curves")}


def ticks(page, chart, axis):
    labels = page.locator(f'[data-chart="{chart}"] .plot > svg > g > text.{axis}')
    labels.first.wait_for()
    return labels.all_text_contents()


def rows(part):
    """A table's rows, each by its columns' titles."""
    part.locator("table.rows").wait_for()
    titles, *cells = part.evaluate(
        """part => [...part.querySelectorAll(".rows tr")].map((row) =>
            [...row.querySelectorAll("td:not(.wires), th:not(:empty)")]
                .map((cell) => cell.textContent))"""
    )
    return [dict(zip(titles, own, strict=True)) for own in cells]


def panel(page, kind):
    return page.locator(f"[data-panel={kind}]")
