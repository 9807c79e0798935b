import re
import sys

from tests import checks


def test_a_check_goes_on_past_failures_and_keeps_what_it_has_found(tmp_path):
    python = [sys.executable, "-c"]
    listed = {
        "fails": (60, [*python, "raise SystemExit('wrong')"]),
        "hangs": (0.1, [*python, "import signal; signal.pause()"]),
        "passes": (60, [*python, f"print(open({str(tmp_path / 'summary.txt')!r}).read())"]),
    }
    assert not checks.run(listed, tmp_path)
    assert (tmp_path / "fails.log").read_text() == "wrong\n"
    assert re.match("fails: FAILED.*\nhangs: STOPPED", (tmp_path / "passes.log").read_text())
    assert checks.run({"passes": listed["passes"]}, tmp_path)
