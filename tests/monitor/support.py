import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from plait.monitor.reading import open_runs


def write_events(folder, *events, tail=""):
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"time": 1000.0 + n} | event) + "\n" for n, event in enumerate(events))
    with (folder / "events.jsonl").open("a") as file:
        file.write("".join(lines) + tail)
    return folder


def opened(folder):
    (run,) = open_runs([folder])
    run.refresh()
    return run


def latest(run, kind, name=""):
    return run.histories[kind, name][-1]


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
    """It fails on leaving if the console got an error."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need Chromium, such as Debian's package chromium"
    with sync_playwright() as playwright:
        browser, errors = playwright.chromium.launch(executable_path=path), []
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors
