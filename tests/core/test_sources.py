import shutil
import subprocess
import sys
from pathlib import Path

import plait


def test_any_edit_changes_the_key_of_the_caches_and_one_after_the_import_matches_none(tmp_path):
    package = shutil.copytree(Path(plait.__file__).parent, tmp_path / "plait")

    def digest(first=""):
        code = f"import runpy; own = runpy.run_path('plait/core/sources.py'); {first}"
        words = [sys.executable, "-c", code + "print(own['digest']())"]
        return subprocess.check_output(words, cwd=tmp_path)

    found = [digest()]
    assert digest() == found[0]
    for name in "ops/activation.py", "graph/formula.py":
        (package / name).write_text((package / name).read_text() + "#")
        found.append(digest())
    found += digest("open('plait/ops/pool.py', 'a').write('#'); "), digest()
    assert len(set(found)) == 5
