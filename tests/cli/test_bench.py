import importlib.util

import pytest

import plait
from benchmarks.cores import SYNC_SECONDS, Work, simulated
from plait.cli import bench
from tests.cli.support import inside


def test_it_times_each_count_of_threads_alone_without_pytorch(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    _, head, *rows = map(str.split, inside("bench", "small", "--rounds", 1).splitlines())
    assert head == ["network", "batch", "threads", "Plait,", "ms", "speed-up"]
    assert [row[:3] for row in rows] == [["small", "128x1x28x28", n] for n in "12"]
    assert float(rows[1][4]) == pytest.approx(float(rows[0][3]) / float(rows[1][3]), 0.05)
    assert "PyTorch is not installed" in capsys.readouterr().err
    with pytest.raises(plait.Unsupported, match="needs the package torch"):
        inside("bench", "--compile")


def test_it_gives_the_ratio_to_pytorchs_best_mode():
    row = inside("bench", "small", "--threads", 1, "--rounds", 1).splitlines()[2].split()
    assert float(row[6]) == pytest.approx(float(row[5]) / float(row[3]), 0.05)
    assert row[7] in ("eager", "channels_last")


@pytest.mark.parametrize(
    ("text", "every", "counts"),
    [(None, 1, [1]), (None, 8, [1, 4, 8]), (None, 64, [1, 4, 16, 64]), ("8, 2 8", 2, [2, 8])],
)
def test_the_counts_of_threads(text, every, counts):
    assert bench._thread_counts(text, every) == counts


@pytest.mark.parametrize(
    "arguments",
    [["resnet19"], ["--threads", "0"], ["--threads", ""], ["--threads", "1-4"], ["--rounds", 0]],
)
def test_bad_options_are_refused_before_anything_runs(arguments):
    with pytest.raises(plait.InvalidArgument, match="bench: "):
        inside("bench", *arguments)


def test_the_simulation_waits_for_items_calls_and_memory():
    first, second = Work(5, 5.0, 0, 0), Work(3, 3.0, 0, 0)
    assert simulated([first, second], 4, 1) == pytest.approx(3 + 2 * SYNC_SECONDS)
    assert simulated([first, second._replace(lead=1)], 4, 1) == pytest.approx(2, 1e-4)
    assert simulated([first._replace(nbytes=100)], 4, 10) == pytest.approx(10, 1e-4)
