"""The page's runs, figures and curves, in headless Chromium."""

import json
import re
import shutil
import signal
import socket
import time
from urllib.parse import urlsplit

import numpy as np
import pytest

import plait
from plait import nn, optim
from tests.cli.support import SAMPLE, command, inside
from tests.monitor.support import (
    browser_page,
    curves,
    panel,
    rows,
    started,
    ticks,
    until,
    watching,
    write_events,
)
from tests.support import normal

HOSTILE = '</script><img src=x onerror="window.hit=1"><b>%{y}</b>'


def is_served(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(address).port)) == 0


def figures(page):
    """Those at the top, by when they are from."""
    page.locator(".group").first.wait_for()
    return page.evaluate(
        """Object.fromEntries([...document.querySelectorAll(".group")].map((group) => [
            group.firstChild.textContent,
            Object.fromEntries([...group.lastChild.children].map((tile) =>
                [...tile.children].map((part) => part.textContent)))]))"""
    )


def fitted(folder, lr=0.05, seed=0, epochs=3, **options):
    random = np.random.default_rng(0)
    x = random.integers(256, size=(36, 1, 2, 2), dtype=np.uint8)
    train, held = (plait.data.Split(own, np.arange(18) % 2) for own in np.split(x, 2))
    plait.seed(seed)
    net = plait.Network(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), optimizer=optim.SGD(lr))
    options |= {"epochs": epochs, "batch_size": 8, "seed": seed, "progress": False}
    return plait.fit(net, plait.data.Dataset(train, validation=held), out=folder, **options)


def test_the_curve_of_a_real_training_grows(tmp_path):
    words = "train", SAMPLE, "--out", tmp_path / "run", "--epochs", 1000, "--monitor"
    with started(*words) as (training, address), browser_page() as page:
        page.goto(address)
        first = curves(page, "loss")["training"]["x"][-1]
        until(page, lambda: curves(page, "loss")["training"]["x"][-1] > first + 40)
        for title in "Time left", "Validation accuracy", "Confusion matrix", "Likely mislabels":
            page.get_by_text(title).last.wait_for()
        for chart in "accuracy", "learning rate", "samples/s", "Memory, GiB":
            assert all(curve["y"] for curve in curves(page, chart).values())
        panel(page, "mistakes").locator("img").first.wait_for()
        assert "Conv" in panel(page, "model").inner_text()
        assert "0.0.weight" in panel(page, "statistics").inner_text()

        assert command("report", tmp_path / "run").returncode == 0
        training.send_signal(signal.SIGINT)
        page.locator(".state.interrupted").last.wait_for()
        page.clock.set_fixed_time(time.time() + 400 * 86400)
        page.goto((tmp_path / "run/report.html").as_uri())
        assert page.locator("#progress .state").inner_text() == "was running"
        assert re.match(rf"Report made on .*{time.strftime('%Y')}", page.inner_text("#made"))
        assert "Time left" not in page.inner_text("#progress")
        training.wait(120)
        until(page, lambda: not is_served(address))


def test_runs_come_and_go_and_the_choice_stays_in_the_address(tmp_path):
    def add(name, began):
        (runs / name).mkdir(parents=True)
        start = {"kind": "run", "state": "running", "step": 0, "time": began}
        write_events(runs / name, start, {"step": 1, "loss": began})

    def listed():
        return [row["Run"] for row in rows(page.locator("#runs"))]

    with watching(runs := tmp_path / "runs") as page:
        page.get_by_text("There is no run in runs yet").wait_for()
        add("m", 100)
        assert page.inner_text("h1") == "m"
        add("a", 300), add("sweep/z", 200)
        until(page, lambda: listed() == ["a", "sweep/z", "m"])
        assert (page.inner_text("h1"), page.url.partition("#")[2]) == ("m", "run=m")
        look = curves(page, "loss: training")["m"]["look"]["colour"]

        page.get_by_role("button", name="sweep/z").click()
        shutil.rmtree(runs / "a")
        until(page, lambda: listed() == ["sweep/z", "m"])
        assert curves(page, "loss: training")["m"]["look"]["colour"] == look
        add("b", 400)
        page.reload()
        assert page.inner_text("h1") == "sweep/z"
        shutil.rmtree(runs / "sweep")
        page.get_by_text("The run sweep/z is not there now").wait_for()
        page.goto(page.url.partition("#")[0])
        assert page.inner_text("h1") == "b"


def test_the_page_outlasts_a_restart_and_asks_for_a_new_token(tmp_path):
    for name in "a", "b":
        write_events(tmp_path / name, {"step": 1, "loss": 1})

    def reaches(step):
        write_events(tmp_path / "a", {"step": step, "loss": 1})
        until(page, lambda: figures(page)["progress"]["Step"] == str(step))

    with browser_page() as page:
        with started("monitor", tmp_path, "--port", 0, PLAIT_MONITOR_TOKEN="one") as (_, address):
            page.goto(address)
            page.get_by_role("button", name="a", exact=True).click()
        page.get_by_text("The monitor does not answer").wait_for()
        words = "monitor", tmp_path, "--port", urlsplit(address).port
        with started(*words, PLAIT_MONITOR_TOKEN="one"):
            reaches(2)
        with started(*words) as (_, address):
            page.get_by_label("Address or token").fill("one")
            page.keyboard.press("Enter")
            page.get_by_text("That is not its token").wait_for()
            page.get_by_label("Address or token").fill(address)
            page.keyboard.press("Enter")
            reaches(3)
            assert not page.is_visible("#token")
        with started(*words, PLAIT_MONITOR_TOKEN="three"):
            page.reload()
            page.get_by_label("Token").fill("three")
            page.keyboard.press("Enter")
            assert page.inner_text("h1") == "a"


@pytest.mark.parametrize("is_old", [False, True])
def test_each_figure_of_a_finished_run_says_its_split_and_epoch(tmp_path, is_old):
    run, words = tmp_path / "run", "--epochs 30 --patience 1 --lr 0.3 --batch-size 64"
    said = inside("train", SAMPLE, "--out", run, *words.split())
    accuracy, best = re.search(r"test accuracy ([\d.]+)% .*epoch (\d+)", said).groups()
    epochs = list(map(json.loads, (run / "log.jsonl").read_text().splitlines()))
    assert int(best) == len(epochs) - 1 < 29
    if is_old:
        as_the_first_release_wrote_it(run)
    with watching(run) as page:
        shown = figures(page)
        at_best, at_last = shown[f"epoch {best}, the best"], shown[f"epoch {len(epochs)}"]
        assert float(at_best["Test accuracy"][:-1]) == pytest.approx(float(accuracy), abs=0.051)
        for own, epoch in (at_best, epochs[-2]), (at_last, epochs[-1]):
            assert float(own["Validation loss"]) == pytest.approx(epoch["validation"]["loss"], 1e-3)
        assert float(at_last["Training loss"]) == pytest.approx(epochs[-1]["loss"], 1e-3)
        assert not [title for title in at_last if "Test" in title]
        assert page.inner_text("#progress .state") == "stopped early"
        assert page.locator('[data-chart="loss"] .mark').all_text_contents() == [
            "best",
            "stopped early",
        ]
        page.get_by_role("button", name="Epoch").click()
        means = curves(page, "loss")["epoch mean"]
        assert means["x"] == [epoch["epoch"] for epoch in epochs]
        assert means["y"] == pytest.approx([epoch["loss"] for epoch in epochs], 1e-6)
        assert f"test split, epoch {best}" in panel(page, "confusion").inner_text()
        assert panel(page, "images").count() == 1 + is_old


def as_the_first_release_wrote_it(run):
    events = []
    for event in map(json.loads, (run / "events.jsonl").read_text().splitlines()):
        if event.get("split") == "test":
            event["note"] = f"test split, epoch {event['epoch']}"
        if event.get("kind") not in ("epoch", "data", "samples", "scores", "plots"):
            newer = "split", "epoch", "options", "numbers", "pairs", "samples"
            events.append({key: x for key, x in event.items() if key not in newer})
    (run / "events.jsonl").unlink()
    write_events(run, *events)


def test_twenty_runs_are_told_apart_sorted_and_filtered(tmp_path):
    losses = {
        f"run-{n}": fitted(tmp_path / f"run-{n}", 0.01 * (1 + n // 2), n % 2, best="loss")
        for n in range(20)
    }
    losses = {name: min(x.validation.loss for x in epochs) for name, epochs in losses.items()}
    with watching(tmp_path) as page:
        listed = rows(table := page.locator("#runs"))
        assert [row["Run"] for row in listed] == list(losses)[::-1]
        assert listed[0].items() >= {"lr": "0.1", "seed": "1"}.items()
        assert not listed[0].keys() & {"model", "epochs", "batch size", "optimiser"}
        assert page.inner_text("h1") == "run-19"
        lines = page.locator('[data-chart="loss: validation"] .line')
        looks = "own => own.map((x) => (x = getComputedStyle(x)).stroke + x.strokeDasharray)"
        assert len(set(lines.evaluate_all(looks))) == 20

        table.get_by_role("button", name="Validation loss").click()
        assert [row["Run"] for row in rows(table)] == sorted(losses, key=losses.get)
        shown = [float(row["Validation loss"]) for row in rows(table)]
        assert shown == pytest.approx(sorted(losses.values()), 1e-3)
        page.get_by_label("Filter the runs").fill("seed=1 LR=0.02")
        assert [row["Run"] for row in rows(table)] == ["run-3"]
        assert list(curves(page, "loss: validation")) == ["run-3"]  # It is not the chosen one.
        page.get_by_label("Filter the runs").fill("seed=1 run-1")
        page.get_by_label("Draw run-11").uncheck()
        page.reload()
        assert set(curves(page, "loss: validation")) == {f"run-{n}" for n in (1, 13, 15, 17, 19)}
        page.locator('[data-chart="loss: validation"] .plot').hover()
        assert "run-1" in page.locator('[data-chart="loss: validation"] .tip').inner_text()


def test_late_scores_odd_figures_and_a_filter_that_hides_the_only_run(tmp_path):
    own = [{"step": n, "huge": x, "accuracy: validation": 70} for n, x in enumerate([1, 1.79e308])]
    write_events(tmp_path / "a", *own), write_events(tmp_path / "b", *own)
    with watching(tmp_path) as page:
        assert rows(page.locator("#runs"))[0]["Validation accuracy"] == "70.00"
        assert "70" in ticks(page, "accuracy: validation", "up")
        page.locator("#log").check()
        assert len(ticks(page, "huge", "up")) > 2
        write_events(tmp_path / "a", {"step": 1, "loss: test": 3})
        until(page, lambda: "3.000" in [x.get("Test loss") for x in rows(page.locator("#runs"))])
        page.get_by_role("button", name="a", exact=True).click()
        page.get_by_label("Filter the runs").fill("b")
        shutil.rmtree(tmp_path / "b")
        page.get_by_text("0 of 1 run; 0 drawn").wait_for()


def test_curves_go_by_step_epoch_or_time_without_the_pause_before_a_resume(tmp_path):
    def sitting(first, began):
        yield {"kind": "run", "state": "running", "format": 1, "step": first, "time": began} | more
        for step in first + 1, first + 2:
            yield {"step": step, "loss": 1, "time": began + 10 * (step - first)}
        yield {"kind": "epoch", "step": step, "epoch": step // 2, "loss": 1, "best": 0}

    more = {"epochs": 2, "steps": 4, "options": {}}
    with watching(write_events(tmp_path, *sitting(0, 100), *sitting(2, 9000))) as page:
        for axis, x in (
            ("Time", [10, 20, 30, 40]),
            ("Epoch", [0.5, 1, 1.5, 2]),
            ("Step", [1, 2, 3, 4]),
        ):
            page.get_by_role("button", name=axis).click()
            assert curves(page, "loss")["training"]["x"] == x


def test_only_curves_of_steps_are_smoothed_and_a_constant_rate_has_its_value(tmp_path):
    noise = np.random.default_rng(0).uniform(1, 2, 300).tolist()
    events = (
        {"step": n, "loss": y, "loss: validation": y, "learning rate": 0.0003}
        | ({"mine": y} if n % 3 == 0 else {})
        for n, y in enumerate(noise)
    )
    with watching(write_events(tmp_path, *events)) as page:
        page.locator("#smoothing").fill("1")
        assert np.std(curves(page, "loss")["training"]["y"]) < np.std(noise) / 3
        assert curves(page, "loss")["validation"]["y"] == noise
        assert curves(page, "mine")[""]["y"] == noise[::3]
        values = list(map(float, ticks(page, "learning rate", "up")))
        assert (0.0003 in values, min(values) > 0.0002, max(values) < 0.0004) == (True,) * 3


def test_zoom_a_log_scale_and_faults(tmp_path):
    noise = np.random.default_rng(0).uniform(1, 2, 20_000).tolist()
    events = ({"step": n, "loss": y / (1 + n)} for n, y in enumerate(noise))
    write_events(tmp_path / "a", *events, tail='{"st')
    write_events(tmp_path / "b", {"step": 1, "loss": 2.0}, {"step": 2, "loss": "nan"}, tail="}{\n")
    write_events(tmp_path / "c")
    with watching(tmp_path) as page:
        page.get_by_role("button", name="c", exact=True).click()
        assert "Nothing has been logged" in page.inner_text("#progress .message")
        chart = "loss: training"
        page.locator("#log").check()
        assert ticks(page, chart, "up") == ["1e-4", "0.001", "0.01", "0.1", "1"]
        page.locator(f'[data-chart="{chart}"] .plot').hover()
        page.mouse.down()
        page.mouse.move(680, 500, steps=4)
        page.mouse.up()
        until(page, lambda: set(np.diff(curves(page, chart)["a"]["x"])) == {1})
        page.get_by_text("Reset zoom").click()
        until(page, lambda: curves(page, chart)["a"]["x"][-1] > 19_900)

        page.get_by_role("button", name="a", exact=True).click()
        assert "damaged" not in page.inner_text("#progress")
        page.get_by_role("button", name="b", exact=True).click()
        assert page.inner_text(".figures .bad") == "NaN"
        assert page.locator(f'[data-chart="{chart}"] .cross').count() == 1
        assert "1 damaged line was skipped" in page.inner_text("#progress")


def test_on_a_phone_a_swipe_scrolls_and_a_tap_tells_the_value(tmp_path):
    for name in "a-long-name-" * 4, "b":
        fitted(tmp_path / name, seed=len(name))
    phone = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
    with watching(tmp_path, **phone) as page:
        plot = page.locator('[data-chart="loss: validation"] .plot')
        plot.tap()
        assert "step" in plot.locator(".tip").inner_text()
        box, before = plot.bounding_box(), page.evaluate("scrollY")
        touch = page.context.new_cdp_session(page)
        for across, down in (15, 0), (3, -15):
            for n, kind in enumerate(["touchStart", *["touchMove"] * 8]):
                point = {"x": 120 + n * across, "y": box["y"] + 150 + n * down}
                touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
            touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        until(page, lambda: page.evaluate("scrollY") > before + 50)
        assert page.is_disabled("#unzoom")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_vanishing_gradients_show_and_the_layers_sort_by_their_median_time(tmp_path):
    plait.seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(20))
    net = plait.Network(nn.Sequential(*blocks, nn.Linear(8, 3)), optimizer=optim.SGD(0.01))
    x, labels = normal(0, (16, 8)), np.arange(16) % 3
    with plait.RunLog(tmp_path) as log:
        log.step(net, x, labels)
        first = net.inspect(x, labels).gradients["0.0.weight"]
        for _ in range(5):
            log.step(net, x, labels)
    with watching(tmp_path) as page:
        chart = "gradient size, on a log scale"
        sizes = curves(page, chart)["step 2"]["y"]
        assert (len(sizes), sizes[0] < 1e-12, sizes[-1] > 1e-3) == (42, True, True)
        assert sizes[0] == pytest.approx(np.hypot(first.mean, first.std), rel=1e-4, abs=0)
        assert float(ticks(page, chart, "up")[0]) < 1e-11
        assert all(float(row["Gradient"]) > 0 for row in rows(panel(page, "statistics")))

        model = panel(page, "model")
        assert "the median of 5 steps" in model.inner_text()
        model.get_by_role("button", name="Time, ms").click()
        times = [float(row["Time, ms"] or 0) for row in rows(model)]
        assert (times, model.locator(".wires").count()) == (sorted(times)[::-1], 0)
        for _ in range(2):
            model.get_by_role("button", name="Time, ms").click()
        assert (rows(model)[0]["Layer"], model.locator(".wires").count()) == ("input ", 1)


def test_a_report_opens_from_disk_and_logged_text_stays_text(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    net = plait.Network(model, optimizer=optim.SGD(0.1))
    x, labels = normal(0, (9, 1, 4, 4)), np.arange(9) % 2
    with plait.RunLog(tmp_path / "<i>run", steps=200) as log:
        for step in range(200):
            log.step(net, x, labels)
            log.scalar(f"mine: {HOSTILE}", step)
        log.evaluate(net, x, 1 - labels, classes=[HOSTILE, "other"])
        log.text(HOSTILE, HOSTILE)
        log.images("pictures", x[:1], captions=[HOSTILE])
    fitted(tmp_path / "other", notes={"<i>": HOSTILE})
    assert command("report", tmp_path).returncode == 0
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := (tmp_path / "report.html").as_uri())
        assert HOSTILE in page.inner_text("#progress .options")
        assert panel(page, "mistakes").locator("img").count()
        page.get_by_role("button", name="<i>run").click()
        assert (page.inner_text("h1"), page.inner_text("#progress .state")) == (
            "<i>run",
            "finished",
        )
        page.get_by_text("Draw only the chosen").click()
        assert len(curves(page, "mine")[HOSTILE]["x"]) == 200
        for kind in "text", "confusion", "images":
            assert HOSTILE in panel(page, kind).last.text_content()
        page.locator('[data-chart="mine"] .plot').hover()
        assert HOSTILE in page.locator('[data-chart="mine"] .tip').text_content()
        assert (page.locator("img[src=x], main i").count(), page.evaluate("window.hit")) == (
            0,
            None,
        )
        assert page.locator(".gallery img").last.evaluate("image => image.naturalWidth") == 4
        assert {url for url in fetched if not url.startswith("data:")} == {address}
