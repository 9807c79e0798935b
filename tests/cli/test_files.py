"""No command loses a file, takes the wrong run, or lets a name act on the terminal."""

import json
import shutil
import signal
from pathlib import Path

import onnx
import pytest

import plait
from tests.cli.support import command, inside
from tests.data.files import class_folders

QUICK = "--epochs", 2, "--batch-size", 8, "--augment", "none"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(Path("a/set"), 24)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def interrupted(monkeypatch, *words):
    step = plait.Network.step
    with monkeypatch.context() as patch:
        patch.setattr(
            plait.Network, "step", lambda *x: signal.raise_signal(signal.SIGINT) or step(*x)
        )
        inside("train", *words)


def test_a_command_replaces_only_what_it_made():
    inside("train", "a/set", *QUICK, "--out", "run")
    before = contents("run")
    for name in before:
        with pytest.raises(plait.DataError, match="pass --overwrite"):
            inside("report", "run", "--out", f"run/{name}")
    with pytest.raises(plait.DataError, match="pass --overwrite"):
        inside("report", "run", "--out", "run/new/../best.safetensors")
    assert contents("run") == before
    plait.onnx.save(plait.load_checkpoint("run").model(), "mine.onnx", (3, 8, 8))
    Path("mine.html").write_text("<!doctype html><title>Plait</title>")
    Path("mine.json").write_text('{"traceEvents": []}')
    shutil.copy("a/set/cat/000.png", "mine.png")
    for words, suffix in [
        (["report", "run", "--out"], "html"),
        (["export", "run"], "onnx"),
        (["data", "a/set", "--out"], "png"),
        (["profile", "small", "--inference", "--repeats", 1, "--trace"], "json"),
    ]:
        kept = (path := Path(f"mine.{suffix}")).read_bytes()
        with pytest.raises(plait.DataError, match="it exists already"):
            inside(*words, path)
        assert path.read_bytes() == kept
        inside(*words, path, "--overwrite")
        inside(*words, path)
        assert path.read_bytes() != kept
    onnx.checker.check_model(model := onnx.load("mine.onnx"))
    model.graph.name = "mine again"
    onnx.save(model, "mine.onnx")
    with pytest.raises(plait.DataError, match="not as plait export made it"):
        inside("export", "run", "mine.onnx")


def test_an_edited_report_is_the_users():
    inside("train", "a/set", *QUICK, "--out", "run")
    inside("report", "run")
    made = (path := Path("run/report.html")).read_bytes()
    for edited in made.replace(b"<body>", b"<body>My notes", 1), made + b"ok":
        path.write_bytes(edited)
        with pytest.raises(plait.DataError, match="not as plait report made it"):
            inside("report", "run")
        assert path.read_bytes() == edited


def test_an_overwritten_run_survives_until_the_new_one_has_finished(monkeypatch, caplog):
    inside("train", "a/set", *QUICK, "--out", "run")
    inside("report", "run")
    before = contents("run")
    for _ in range(2):
        interrupted(monkeypatch, "a/set", *QUICK, "--seed", 1, "--out", "run", "--overwrite")
        assert contents("run/overwritten").items() >= before.items()
    assert "is kept in run/overwritten" in caplog.text
    assert plait.load_checkpoint("run/overwritten").epoch > plait.load_checkpoint("run").epoch
    Path("run/overwritten-2/notes.txt").touch()
    shutil.copytree("run/overwritten", "run/overwritten-3")
    inside("train", "a/set", "--out", "run", "--resume")
    assert contents("run").keys() == before.keys() - {"report.html"}
    assert contents("run/overwritten-3").items() >= before.items()
    shutil.rmtree("run/overwritten-3")
    assert list(Path("run").glob("*/*")) == [Path("run/overwritten-2/notes.txt")]


def test_resuming_keeps_the_log_of_another_program():
    Path("run").mkdir()
    Path("run/log.jsonl").write_text(text := '{"epoch": 1, "mAP": 0.3}\n')
    with pytest.raises(plait.DataError, match="would be lost"):
        inside("train", "a/set", "--out", "run", "--resume")
    assert Path("run/log.jsonl").read_text() == text


def test_resume_finds_the_run_of_this_data_or_lists_the_candidates(monkeypatch):
    class_folders(Path("b/set"), 24, seed=1)
    for data in "a/set", "b/set":
        interrupted(monkeypatch, data, *QUICK)
    shutil.move("a/set", "renamed")
    assert inside("train", "renamed", "--resume").endswith("saved to runs/set\n")
    assert plait.load_checkpoint("runs/set-2").epoch == 0
    interrupted(monkeypatch, "renamed", *QUICK, "--out", "runs/other")
    assert inside("train", "renamed", "--resume").endswith("saved to runs/other\n")
    with pytest.raises(plait.DataError, match="trained on it: runs/other, runs/set;"):
        inside("train", "renamed", "--resume")
    class_folders(Path("renamed"), 3, seed=2, suffix=".bmp")
    with pytest.raises(plait.DataError, match="candidates are runs/other, runs/set;"):
        inside("train", "renamed", "--resume")
    class_folders(Path("new"), 24, seed=3)
    assert inside("train", "new", *QUICK, "--resume").endswith("saved to runs/new\n")


def test_escape_codes_in_names_are_shown_as_text(capsys, caplog):
    code = "\x1b]0;x\x07\x9b\r"
    Path("a/set/cat").rename(folder := Path(f"a/set/cat{code}"))
    (folder / "000.png").rename(folder / f"0\t\n{code}.png")
    (folder / f"bad{code}.png").write_text("junk")
    run = f"run{code}"
    texts = [
        inside("train", "a/set", *QUICK, "--out", run),
        inside("evaluate", run, "a/set"),
        lines := inside("predict", run, folder),
        inside("data", "a/set"),
        inside("export", run, f"{code}.onnx"),
        inside("report", run),
        inside("summary", run),
        capsys.readouterr().err,
        caplog.text,
        command("evaluate", run, "a/set", code).stderr,
    ]
    with pytest.raises(plait.DataError) as refusal:
        plait.data.load(f"none{code}")
    for text in *texts, str(refusal.value):
        assert "\\x1b" in text
        assert text.replace("\n", "").replace("\t", "").isprintable()
    assert [line.count("\t") for line in lines.splitlines()] == [2] * 8
    assert code in json.loads(inside("predict", run, folder, "--json").splitlines()[0])["file"]
