import json
import os
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import plait
from plait.monitor import following
from plait.monitor.folders import RunFolders
from plait.monitor.series import Series
from plait.monitor.tensorboard import write_event_files
from plait.monitor.views import curves_of, progress_of, summary_of
from tests.monitor.support import latest, opened, write_events


def points(run, name="loss"):
    return list(zip(run.scalars[name].x.tolist(), run.scalars[name].y.tolist(), strict=True))


def test_a_half_written_line_is_read_once_it_is_whole(tmp_path):
    run = opened(write_events(tmp_path, {"step": 1, "loss": 3}, tail='{"step": 2, "lo'))
    assert (points(run), progress_of(run)["damaged"]) == ([(1, 3)], 0)
    write_events(tmp_path, tail='ss": 4}\n')
    run.refresh()
    assert points(run) == [(1, 3), (2, 4)]


@pytest.mark.parametrize("chunk", [1, 1 << 18])
def test_a_step_that_is_logged_again_replaces_what_came_from_it_on(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(following, "_CHUNK", chunk)
    first = [{"step": n, "loss": n, "other": 0} for n in range(1, 6)]
    run = opened(write_events(tmp_path, *first, {"step": 3, "loss": -3}, first[0] | {"step": 4}))
    assert points(run) == [(1, 1), (2, 2), (3, -3), (4, 1)]


def test_a_resumed_run_drops_what_came_after_its_step_and_its_test_score(tmp_path):
    text = {"kind": "text", "name": "a", "text": "", "step": 9}
    events = {"step": 2, "loss": 1, "accuracy: test": 1}, {"step": 9, "loss": 1, "late": 1}, text
    start = {"kind": "run", "state": "running", "step": 2, "epochs": 3}
    run = opened(write_events(tmp_path, *events, start))
    assert (list(run.scalars), points(run), run.histories) == (["loss"], [(2, 1)], {})


def test_a_folder_that_becomes_a_link_is_not_followed(tmp_path):
    run = opened(write_events(tmp_path / "run", {"step": 1, "loss": 3}))
    (tmp_path / "run").rename(tmp_path / "elsewhere")
    (tmp_path / "run").symlink_to("elsewhere")
    run.refresh()
    assert (run.scalars, "link" in progress_of(run)["message"]) == ({}, True)


def test_a_replaced_log_is_read_from_its_start(tmp_path):
    run = opened(write_events(tmp_path, {"step": 1, "loss": 3}))
    (tmp_path / "events.jsonl").write_text('{"step": 7, "new": 1}\n' * 9)
    run.refresh()
    assert list(run.scalars) == ["new"]


DAMAGE = [
    b"\xff\x00", b"[]", b"7", b"{}", b'{"step": "x", "loss": 1}', b'{"step": 5, "loss": [1]}',
    b'{"step": 5, "loss": {}}', b'{"step": "nan", "loss": 1}', b'{"kind": []}', b"[" * 5000,
    b'{"kind": "text", "step": 1, "time": 1, "name": 1, "text": ""}',
    b'{"kind": "images", "step": 1, "time": 1, "name": "a", "images": '
    b'[{"data": "https://example.test/a.png", "caption": ""}]}',
]  # fmt: skip


@pytest.mark.parametrize("line", DAMAGE, ids=range(len(DAMAGE)))
def test_a_damaged_line_is_counted_and_costs_no_other(tmp_path, line):
    good = b'{"step": %d, "loss": 1}\n'
    (tmp_path / "events.jsonl").write_bytes(good % 1 + line + b"\n" + good % 9)
    run = opened(tmp_path)
    assert (points(run), progress_of(run)["damaged"], run.histories) == ([(1, 1), (9, 1)], 1, {})
    json.dumps([summary_of(run), curves_of(run, 10)], allow_nan=False)


def test_an_outline_keeps_spikes_and_marks_what_is_not_finite():
    series, y = Series(), np.ones(1_000_000)
    y[[123_456, 500_000, 999_999]] = 50, np.inf, np.nan
    series.extend(np.arange(len(y), dtype=float), y)
    outline = series.outline(1000)
    assert (len(outline["x"]), max(outline["high"]), min(outline["low"])) == (1000, 50, 1)
    assert outline["bad"] == [500_000, 999_999]
    assert series.outline(1000, 123_455, 123_457)["y"] == [1, 1, 50, 1]


def test_progress_and_the_time_left(tmp_path):
    start = {"kind": "run", "state": "running", "step": 0, "format": 1, "steps": 100}
    run = opened(write_events(tmp_path, start, *({"step": n, "loss": 1} for n in range(1, 21))))
    assert progress_of(run).items() >= {"state": "running", "step": 20, "seconds_left": 80}.items()
    os.utime(tmp_path / "events.jsonl", (0, 0))
    run.refresh()
    assert progress_of(run).items() >= {"state": "stopped", "seconds": 20}.items()
    assert "seconds_left" not in progress_of(run)

    # The pause between a kill and a resume does not count.
    again = start | {"step": 20, "time": 5000}, start | {"state": "finished", "time": 5003}
    del again[1]["format"]
    assert progress_of(opened(write_events(tmp_path, *again)))["seconds"] == 23
    assert (
        "upgrade" in progress_of(opened(write_events(tmp_path, start | {"format": 2})))["message"]
    )


def test_a_run_without_events_shows_its_epochs(tmp_path):
    record = {"epoch": 1, "loss": 2.0, "samples_per_second": 9.0, "validation": {"loss": 3.0}}
    (tmp_path / "log.jsonl").write_text(json.dumps(record) + "\n")
    run = opened(tmp_path)
    assert (points(run, "loss: validation"), progress_of(run)["epoch"]) == ([(1, 3)], 1)
    shown = [(own["split"], own["value"], own["when"]) for own in summary_of(run)["figures"]]
    assert shown == [("training", "2.0", "epoch 1"), ("validation", "3.0", "epoch 1")]
    assert curves_of(run, 10)["axes"] == {"epoch": [[0, 1], [0, 1]]}


def test_runs_in_several_folders_have_names_of_their_own(tmp_path):
    for name in "x/runs/a", "y/runs/a", "y/runs/a/overwritten", "y/runs/.hidden", "lone":
        (tmp_path / name).mkdir(parents=True)
        write_events(tmp_path / name)
    (tmp_path / "x/runs/link").symlink_to(tmp_path / "lone")
    folders = RunFolders(tmp_path / name for name in ("x/runs", "y/runs", "lone", "lone", "later"))
    folders.refresh()
    assert list(folders.runs) == ["x/runs/a", "y/runs/a", "lone"]


def test_of_many_images_an_even_few_are_kept(tmp_path):
    events = ({"kind": "images", "name": "a", "step": n, "images": []} for n in range(1000))
    run = opened(write_events(tmp_path, *events))
    steps = [event["step"] for event in run.histories["images", "a", ""]]
    assert (len(steps), steps[0], latest(run, "images", "a")["step"]) == (16, 0, 999)
    assert np.diff(steps).max() < 200


def test_event_files_for_tensorboard(tmp_path):
    with plait.RunLog(tmp_path) as log:
        log.scalar("loss: validation", 0.25, step=3)
        log.text("note", "<b>")
        log.images("picture", np.zeros((1, 5, 6)))
    write_event_files(opened(tmp_path))
    (path,) = write_event_files(opened(tmp_path)).iterdir()
    content, found = path.read_bytes(), {}
    while content:  # A record is its length, a checksum, the event, and another checksum.
        (size,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found |= {value.tag: (event.step, value) for value in event.summary.value}
    assert (found["loss/validation"][0], found["loss/validation"][1].simple_value) == (3, 0.25)
    assert found["note/text_summary"][1].tensor.string_val == [b"<pre>&lt;b&gt;</pre>"]
    assert found["picture/0"][1].image.width == 6
