"""The page in headless Chromium."""

import signal
import socket
import time
from urllib.parse import urlsplit

import numpy as np

import plait
from plait import nn, optim
from tests.cli.support import SAMPLE, command
from tests.monitor.support import browser_page, started, write_events
from tests.support import normal

HOSTILE = '</script><img src=x onerror="window.hit=1"><b>%{y}</b>'


def plot(page, chart, expression):
    return page.locator(f'[data-chart="{chart}"] .js-plotly-plot').evaluate(f"plot => {expression}")


def until(page, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(100)


def is_served(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(address).port)) == 0


def test_the_curve_of_a_real_training_grows(tmp_path):
    words = "train", SAMPLE, "--out", tmp_path / "run", "--epochs", 1000, "--monitor"
    with started(*words) as (training, address), browser_page() as page:
        page.goto(address)

        def steps():
            return plot(page, "loss", "Math.max(...plot.data[0].x)")

        first = steps()
        until(page, lambda: steps() > first + 40)
        for title in "Time left", "Validation accuracy", "Worst mistakes", "Confusion matrix":
            page.get_by_text(title).wait_for()
        for chart in "accuracy", "learning rate", "samples/s", "Memory, GiB":
            assert plot(page, chart, "plot.data[0].y.length")
        assert "Conv" in page.locator("[data-panel=model]").inner_text()
        assert "0.0.weight" in page.locator("[data-panel=statistics]").inner_text()
        training.send_signal(signal.SIGINT)
        page.locator(".state.interrupted").wait_for()
        page.goto("about:blank")
        training.wait(120)
        until(page, lambda: not is_served(address))


def test_a_chart_stays_when_another_one_joins_it(tmp_path):
    run = write_events(tmp_path / "a", {"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0})
    with started("monitor", run, "--port", 0) as (_, address), browser_page() as page:
        page.goto(address)
        first = page.locator('[data-chart="loss"] .js-plotly-plot').element_handle()
        write_events(run, {"step": 3, "loss": 0.5, "accuracy": 0.5})
        assert plot(page, "accuracy", "plot.data.at(-1).x") == [3]
        assert first.evaluate("plot => plot.isConnected && plot.data.at(-1).x") == [1, 2, 3]


def test_a_report_opens_from_disk_and_logged_text_stays_text(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    net, x, labels = (
        plait.Network(model, optimizer=optim.SGD(0.1)),
        normal(0, (9, 1, 4, 4)),
        np.arange(9) % 2,
    )
    with plait.RunLog(tmp_path / "<i>run", steps=200) as log:
        for step in range(200):
            log.step(net, x, labels)
            log.scalar(f"mine: {HOSTILE}", step)
        log.evaluate(net, x, 1 - labels, classes=[HOSTILE, "other"])
        log.text(HOSTILE, HOSTILE)
        log.images("pictures", x[:1], captions=[HOSTILE])
    assert command("report", tmp_path / "<i>run").returncode == 0
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := (tmp_path / "<i>run/report.html").as_uri())
        assert page.locator("h1").inner_text() == "<i>run"
        assert page.locator(".state").inner_text() == "finished"
        assert plot(page, "mine", "plot.data.at(-1).x.length") == 200
        for panel in "text", "confusion", "images":
            assert HOSTILE in page.locator(f"[data-panel={panel}]").last.text_content()
        page.locator('[data-chart="mine"] .nsewdrag').hover(force=True)
        assert HOSTILE[:20] in page.locator(".hoverlayer .legendtext").last.text_content()
        assert page.locator("img[src=x], main i:not([style])").count() == 0
        assert page.evaluate("window.hit") is None
        assert page.locator(".gallery img").last.evaluate("image => image.naturalWidth") == 4
        assert {url for url in fetched if not url.startswith("data:")} == {address}
        page.set_viewport_size({"width": 360, "height": 700})
        until(page, lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)


def test_several_runs_with_zoom_smoothing_a_log_scale_and_faults(tmp_path):
    noise = np.random.default_rng(0).uniform(1, 2, 20_000).tolist()
    write_events(
        tmp_path / "a", *({"step": n, "loss": y} for n, y in enumerate(noise)), tail='{"st'
    )
    write_events(tmp_path / "b", {"step": 1, "loss": 2.0}, {"step": 2, "loss": "nan"}, tail="}{\n")
    (empty := tmp_path / "c").mkdir()
    with started("monitor", tmp_path, empty, "--port", 0) as (_, address), browser_page() as page:
        page.goto(address)
        named = "plot.data.filter(trace => trace.name)"
        assert plot(page, "loss", f"{named}.map(trace => trace.name)") == [
            "a training",
            "b training",
        ]
        assert "damaged" not in page.locator("#progress").inner_text()
        spread = np.std(plot(page, "loss", f"{named}[0].y"))
        page.locator("#smoothing").fill("0")
        assert np.std(plot(page, "loss", f"{named}[0].y")) > 2 * spread
        page.locator("#log").check()
        assert plot(page, "loss", "plot.layout.yaxis.type") == "log"

        box = page.locator('[data-chart="loss"] .nsewdrag').first.bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 340, box["y"] + 50, steps=4)
        page.mouse.up()
        until(page, lambda: set(np.diff(plot(page, "loss", f"{named}[0].x"))) == {1})
        page.get_by_text("Reset zoom").click()
        until(page, lambda: plot(page, "loss", f"{named}[0].x.at(-1)") > 19_900)

        page.get_by_label("Draw a").uncheck()
        assert plot(page, "loss", "plot.data.map(trace => trace.x)") == [[1], [2]]
        page.get_by_role("button", name="b", exact=True).click()
        assert page.locator(".figures .bad").inner_text() == "NaN"
        assert "1 damaged line was skipped" in page.locator("#progress").inner_text()
        page.get_by_role("button", name="c", exact=True).click()
        assert "Nothing has been logged" in page.locator("#progress").inner_text()
