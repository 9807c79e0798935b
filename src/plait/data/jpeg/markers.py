"""The structure of a JPEG file: whether all of it is there, and which parts code its picture.

A file is a series of segments, each after a marker of two bytes. A *scan* is a segment that coded
pixels follow. Decoders fill in whatever a scan lacks without an error, so that is looked for here.
"""

import io
import re
from dataclasses import dataclass, field

MAX_SCANS = 100
TRUNCATED = "it is truncated or damaged: its data ends before its picture does"

BASELINE, HUFFMAN_TABLES = 0xC0, 0xC4
_START, _END, _SCAN, _QUANTIZATION_TABLES, _INTERVAL = 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
_FRAMES = frozenset(range(0xC0, 0xD0)) - {HUFFMAN_TABLES, 0xC8, 0xCC}
_SEQUENTIAL, _PROGRESSIVE, _FIRST_ARITHMETIC = (BASELINE, 0xC1), (0xC2, 0xCA), 0xC9
_RESTARTS = range(0xD0, 0xD8)
_CODING = _FRAMES | {HUFFMAN_TABLES, _QUANTIZATION_TABLES, _INTERVAL, _SCAN}
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JFIF = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
# The 64 bits that libjpeg reads ahead. They are all ones, which no Huffman code is.
_LOOKAHEAD = b"\xff\x00" * 8


class _Exhaustible(io.BytesIO):
    """Raises at its end, where a program may have told Pillow to make up the rest."""

    def read(self, size: int | None = -1) -> bytes:
        if not (content := super().read(size)) and size:
            raise ValueError(TRUNCATED)
        return content


@dataclass
class Structure:
    blob: bytes
    frame: int = 0  # The marker that tells how the picture is coded.
    components: bytes = b""
    interval: int = 0  # The groups of blocks from one restart marker to the next.
    restarts: int = 0  # In the last scan.
    scans: list[bytes] = field(default_factory=list)  # Their headers.
    segments: list[tuple[int, bytes]] = field(default_factory=list)  # Those that code the picture.
    pixels: slice = field(default_factory=lambda: slice(0))  # Those of the last scan.

    @property
    def is_one_pass(self) -> bool:
        return self.frame in _SEQUENTIAL and len(self.scans) == 1

    def for_pillow(self) -> io.BytesIO:
        """With no marker after a lone scan, libjpeg asks for more if that is too short."""
        if self.is_one_pass:
            return _Exhaustible(self.blob[: self.pixels.stop] + _LOOKAHEAD)
        return _Exhaustible(self.blob)

    def without_metadata(self) -> bytearray:
        """A file of one pass, with nothing but its picture."""
        pixels = self.blob[self.pixels].rstrip(b"\xff")
        return bytearray().join([_JFIF, *(own for _, own in self.segments), pixels, b"\xff\xd9"])

    def check_length(self, blocks: int) -> None:
        """Huffman codes spend at least a bit on each block."""
        if self.frame < _FIRST_ARITHMETIC and blocks > 8 * self.pixels.stop:
            raise ValueError(TRUNCATED)


def structure_of(blob: bytes) -> Structure:
    """Up to the end of the first picture. A fault raises ValueError."""
    if not blob.startswith(b"\xff\xd8\xff"):
        raise ValueError("it is not a JPEG file" if blob else "it is empty")
    found = Structure(blob)
    marker, at = _next_marker(blob, 2)
    while marker != _END:
        end = at + 2
        if marker != _START and marker not in _RESTARTS:
            end += max(int.from_bytes(blob[end : end + 2]), 2)
        if marker in _CODING:
            _note(found, marker, blob[at:end])
        if marker == _SCAN:
            end = _pass_pixels(found, end)
        marker, at = _next_marker(blob, end)
    if not found.scans or set(found.components) - _finished(found):
        raise ValueError(TRUNCATED)
    return found


def _next_marker(blob: bytes, start: int) -> tuple[int, int]:
    if not (match := _MARKER.search(blob, start)):
        raise ValueError(TRUNCATED)
    return match[0][1], match.start()


def _note(found: Structure, marker: int, segment: bytes) -> None:
    found.segments.append((marker, segment))
    if marker in _FRAMES:
        found.frame, found.components = marker, segment[10::3]
    elif marker == _INTERVAL:
        found.interval = int.from_bytes(segment[4:6])
    elif marker == _SCAN:
        found.scans.append(segment)
        if len(found.scans) > MAX_SCANS:
            raise ValueError(f"it has more than {MAX_SCANS} scans, the limit")


def _pass_pixels(found: Structure, start: int) -> int:
    """Where a scan's pixels end. Restart markers among them count from 0 to 7, again and again."""
    found.restarts = 0
    marker, at = _next_marker(found.blob, start)
    while marker in _RESTARTS:
        if not found.interval or marker != _RESTARTS[found.restarts % len(_RESTARTS)]:
            raise ValueError("it is damaged: a restart marker is missing or out of place")
        found.restarts += 1
        marker, at = _next_marker(found.blob, at + 2)
    found.pixels = slice(start, at)
    return at


def _finished(found: Structure) -> set[int]:
    """The components of which a scan brings the last bit of the last coefficient."""
    return {
        component
        for scan in found.scans
        if found.frame not in _PROGRESSIVE or (scan[-2] == 63 and not scan[-1] & 15)
        for component in scan[5:-3:2]
    }
