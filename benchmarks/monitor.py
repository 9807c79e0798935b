"""What the run log costs a training, and how soon a long one opens. `opening` needs Chromium.

python -m benchmarks.monitor [cost] [opening]
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

import plait
from benchmarks.timing import print_tables
from plait.backends.cpu import settings
from plait.backends.cpu.jit.cache import DiskCache
from plait.bench.contestant import plait_network, timed
from plait.bench.workloads import WORKLOADS

SECONDS, STEPS = 60, 1_000_000
NOTE_THE_AXES = """(function look() {
    const chart = document.querySelector('[data-chart="Memory, GiB"]');
    if (!chart?.querySelector("text.up ~ svg .line")) requestAnimationFrame(look);
    else setTimeout(() => (window.shown = Date.now()));  // After this frame has been painted.
})()"""


def writer_seconds() -> float:
    (own,) = (thread.native_id for thread in threading.enumerate() if thread.name == "plait-log")
    return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id == own)


def cost() -> None:
    """Logged and plain steps of one network in turn. The writing thread's time counts as logged."""
    print(
        "| network | steps of each | plain, s | logged, s | cost | standard error "
        "| the first look, s | cost with that |"
    )
    print("|---" * 8 + "|")
    for name in "small", "resnet18", "unet":
        net, batch = plait_network(WORKLOADS[name]), WORKLOADS[name].batch()
        with (
            tempfile.TemporaryDirectory() as folder,
            settings.using(replace(settings.current(), cache=DiskCache(Path(folder, "cache")))),
            plait.RunLog(Path(folder, "run")) as log,
        ):
            calls = partial(net.step, *batch), partial(log.step, net, *batch)
            pairs = []
            calls[0](), calls[1]()
            # The first look at the gradients plans and compiles, once in a run.
            once = timed(calls[1]) - timed(calls[0])
            while sum(pair[0] for pair in pairs) < SECONDS:
                seconds = {n: timed(calls[n]) for n in ((0, 1) if len(pairs) % 2 else (1, 0))}
                pairs.append((seconds[0], seconds[1]))
            plain, logged = np.sum(pairs, 0)
            logged += writer_seconds()
        error = np.diff(pairs).std() * len(pairs) ** 0.5 / plain
        figures = f"{plain:.1f} | {logged:.1f} | {logged / plain - 1:.1%} | {error:.1%}"
        figures += f" | {once:.1f} | {(logged + once) / plain - 1:.1%}"
        print(f"| {name} | {len(pairs)} | {figures} |", flush=True)


def write_long_log(folder: Path) -> None:
    """As `fit` would write it, with the machine's figures after every 25th step."""
    noise = np.random.default_rng(0).random(STEPS).round(6).tolist()
    with (folder / "events.jsonl").open("w") as file:
        for step, x in enumerate(noise, 1):
            events = [{"step": step, "loss": x, "accuracy": x, "learning rate": x, "samples/s": x}]
            names = (
                f"{a}: {b}"
                for a in ("Processor use, %", "Memory, GiB")
                for b in ("this run", "machine")
            )
            events += [dict.fromkeys(names, x)] if step % 25 == 0 else []
            for event in events:
                file.write(
                    json.dumps({"time": 1.8e9 + step / 5} | event, separators=(",", ":")) + "\n"
                )


def shown(browser, address: str, start: float) -> float:
    """Seconds from `start` until the last chart has its curves and axes."""
    with browser.new_page() as page:
        page.add_init_script(NOTE_THE_AXES)
        page.goto(address, wait_until="commit")
        while (end := page.evaluate("window.shown")) is None:
            if time.time() - start > SECONDS:
                raise TimeoutError("the page has drawn no chart")
            page.wait_for_timeout(200)
        return end / 1000 - start


def opening() -> None:
    """Seconds until Chromium has drawn a log of a million steps; the median of five."""
    cold, warm, stored = [], [], []
    command = [sys.executable, "-m", "plait"]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_long_log(Path(folder))
        subprocess.run([*command, "report", folder], check=True, stdout=subprocess.DEVNULL)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            start, words = time.time(), [*command, "monitor", folder]
            with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
                address = re.search(r"http\S+", server.stdout.readline())[0]
                cold.append(shown(browser, address, start))
                warm.append(shown(browser, address, time.time()))
                server.kill()
            stored.append(shown(browser, Path(folder, "report.html").as_uri(), time.time()))
    print("| | seconds |\n|---|---|")
    names = "the page of a running monitor", "the report", "from starting `plait monitor`"
    for name, seconds in zip(names, (warm, stored, cold), strict=True):
        print(f"| {name} | {np.median(seconds):.1f} |")


if __name__ == "__main__":
    print_tables([cost, opening], __doc__)
