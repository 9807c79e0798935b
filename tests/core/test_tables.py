from plait.core.tables import table


def test_cells_stay_text_and_line_up_however_wide_they_are(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "dumb", "COLUMNS": "20"}.items():
        monkeypatch.setenv(name, value)
    rows = [["class", "n"], ["漢字", "1"], ["[b]x", "22"], ["\x1b", "3"]]
    assert table(rows, left=1).splitlines() == ["class   n", "漢字    1", "[b]x   22", r"\x1b    3"]
    assert table([["a b " * 99 + "c", "d"]], left=2) == "a b " * 99 + "c  d"
