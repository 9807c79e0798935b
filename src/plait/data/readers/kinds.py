"""Sorting image files into kinds by their paths, so that the files of one sample can be matched.

In `gtFine/aachen/aachen_000012_labelIds.png`, the pieces that many files share are *marks*, and
give the file's kind. The others, here the number, are its *key*, and name the sample. With n
samples of k kinds, a mark occurs about n times and a key k times. The root of n * k lies between.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from plait.data import lazy
from plait.data.pixels.looks import Look, look_of
from plait.data.readers import words
from plait.data.readers.inventory import File, Folder

Pieces: TypeAlias = tuple[str, ...]
_KNOWN = words.IMAGES | words.MASKS | words.SIDE_MASKS | set(words.SPLITS)
_TWO_RUNS = re.compile(r"([^\W\d]+)(\d+)|(\d+)([^\W\d]+)")
_GLUED_ENDING = re.compile(r"(?<=\d)(mask|seg|gt|label)\b")
_LOOKED_AT, _LOOKED_AT_IF_BLANK = 5, 30
# Kinds are compared in pairs, so there are at most this many times the root of the files' count.
_MOST_KINDS = 6
# A word with more numbers than these counts the samples, as in case7, however few there are.
_FEW_NUMBERS = 3


@dataclass(eq=False)
class Kind:
    """`files` are by the keys of their names, and then by those of their folders."""

    marks: frozenset[str]
    first: File
    files: dict[Pieces, dict[Pieces, list[File]]] = field(default_factory=dict)

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return words.letters("/".join((*self.first.folder.route, self.first.stem)))

    @property
    def every(self) -> list[File]:
        return [file for own in self.files.values() for files in own.values() for file in files]

    @functools.cached_property
    def look(self) -> Look:
        """Judged by a sample of its files. Blank ones say nothing, so they prolong the search."""
        every, looks = self.every, Counter[Look]()
        for n in lazy.spread(len(every), _LOOKED_AT_IF_BLANK).tolist():
            looks[look_of(every[n].path)] += 1
            told = looks.total() - looks[Look.BLANK] - looks[Look.TINT]
            if told >= _LOOKED_AT or 2 * looks[Look.OTHER] >= told + 2:
                break
        if 3 * looks[Look.OTHER] > looks.total() - looks[Look.BLANK] - looks[Look.TINT]:
            return Look.OTHER
        order = Look.SOFT, Look.CRISP, Look.GRAINY, Look.TINT
        return next((look for look in order if looks[look]), Look.BLANK)


def _chunks(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", _GLUED_ENDING.sub(r"_\1", words.folded(text)))


class _Marks:
    """Finds the marks by counting chunks, which are the parts of a name between separators."""

    def __init__(self, counts: Counter[str], least: float) -> None:
        self._least, self._counts = least, Counter(counts)
        self._numbers = Counter[str]()
        for chunk, count in counts.items():
            if runs := _TWO_RUNS.fullmatch(chunk):
                self._counts[runs[1] or runs[4]] += count
                self._numbers[runs[1] or runs[4]] += 1

    def _is_mark(self, piece: str) -> bool:
        return piece in _KNOWN or self._counts[piece] >= self._least

    def parted(self, chunks: Iterable[str]) -> tuple[Pieces, Pieces]:
        """The marks, and the key."""
        marks, key = [], []
        for chunk in chunks:
            runs = _TWO_RUNS.fullmatch(chunk)
            is_counted = runs and self._numbers[runs[1] or runs[4]] > _FEW_NUMBERS
            if self._is_mark(chunk) and not is_counted:
                marks.append(chunk)
            elif runs and self._is_mark(runs[1] or runs[4]):
                marks.append(runs[1] or runs[4])
                key.append(runs[2] or runs[3])
            else:
                key.append(chunk)
        return tuple(marks), tuple(piece.lstrip("0") for piece in key)


def kinds_of(images: Sequence[File]) -> list[Kind]:
    by_folder = defaultdict[Folder, list[File]](list)
    for file in images:
        by_folder[file.folder].append(file)
    routes = {folder: _chunks("/".join(folder.route)) for folder in by_folder}
    stems = {f: own for files in by_folder.values() for f, own in _stems(files).items()}
    in_routes = Counter[str]()
    for folder, files in by_folder.items():
        in_routes.update(dict.fromkeys(routes[folder], len(files)))
    # A number alone in a name always tells the sample.
    in_stems = Counter(chunk for own in stems.values() for chunk in own if not chunk.isdigit())
    least = max(len(images) ** 0.5 / 2, 2)
    while True:
        of_routes, of_stems = _Marks(in_routes, least), _Marks(in_stems, least)
        found: dict[object, Kind] = {}
        for folder, files in by_folder.items():
            above, place = of_routes.parted(routes[folder])
            for file in files:
                marks, key = of_stems.parted(stems[file])
                if (name := (above, marks, file.suffix, folder.split)) not in found:
                    found[name] = Kind(frozenset(above).difference(words.SPLITS).union(marks), file)
                found[name].files.setdefault(key, {}).setdefault(place, []).append(file)
        # Names that combine common words would make a kind of each file.
        if len(found) <= _MOST_KINDS * len(images) ** 0.5 or least > len(images):
            return list(found.values())
        least *= 4


def _stems(files: Sequence[File]) -> dict[File, list[str]]:
    """Without the "_0000" that nnU-Net adds to each in imagesTr, as the number of its channel."""
    found = {file: _chunks(file.stem) for file in files}
    is_numbered = words.folded(files[0].folder.name) in ("imagestr", "imagests") and all(
        own[1:][-1:] == ["0000"] for own in found.values()
    )
    return {file: own[:-1] for file, own in found.items()} if is_numbered else found
