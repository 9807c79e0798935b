"""What a folder holds, before any reading is chosen: images, masks, tables and arrays."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import NONE, Options, UnmatchedError
from plait.data.readers import cells, cifar, idx, listed_labels, pairs, pixel_rows, splits, tables
from plait.data.readers.finder import Finder
from plait.data.readers.folders import FOLDERS
from plait.data.readers.inventory import File, Inventory, matching
from plait.data.readers.names import NAMES
from plait.data.readers.reading import UNRELATED, Labelling, Reading
from plait.data.readers.roles import Roles
from plait.data.readers.words import GUESSES, SPLITS, letters, split_in

_WORKBOOKS = ".xlsx", ".xls", ".ods", ".parquet"
_UNREAD = *_WORKBOOKS, ".mat", ".xml", ".h5", ".pkl", ".npy"


class Survey:
    """With `only`, that file in the folder is the one table, and the one source of labels.

    `wanted` has the images that the options leave, and `photos` those of them that are not masks.
    `faults` says why a file that could have been a table of the images is none.
    """

    def __init__(
        self, path: Path, options: Options, *, only: str | None = None, is_searched: bool = True
    ) -> None:
        self.options, self.only, self._paths = options, only, dict[str, str]()
        self.inventory = files = Inventory(path, is_searched=is_searched)
        self.root = files.root
        if only:
            files.others = [File(self.root, only)]
        asked_masks = self._picked("masks", options.masks, files.images)
        asked_images = self._picked("images", options.images, files.images)
        table_pattern = None if options.labels in (FOLDERS, NAMES) else options.labels
        self.asked_tables = self._picked("labels", table_pattern, files.others)
        every, self.listed = list(files.images), {*files.images, *files.others}
        self._excluded = {
            file: None
            for pattern in options.exclude or ()
            if pattern != NONE
            for file in self._picked("exclude", pattern, [*files.images, *files.others])
        }
        files.remove(self._excluded)
        splits.mark(self.root, options)
        self.wanted = [file for file in files.images if file in asked_images or not asked_images]
        self.pairing = pairs.read(self.root, files.images, set(self.wanted), asked_masks, options)
        self.masks = self.pairing.masks
        self.photos = [file for file in self.wanted if file not in self.masks]
        self.find = Finder(self.root, every, set(every).difference(self.photos))
        self.tables: list[tables.Table] = []
        self.arrays: list[File] = []
        self.faults: dict[File, DataError] = {}
        self._sidecars: list[File] = []
        self._sort_others()
        self.roles = [Roles(table, options) for table in self.tables]

    def _picked(self, name: str, pattern: str | None, files: Sequence[File]) -> dict[File, None]:
        """The files that an option picks. A path outside the data set is added to `files` first."""
        if pattern is None or (name != "labels" and self.only and not self.inventory.images):
            return {}
        found = matching(files, pattern)
        for path in self.root.path / pattern, Path(os.path.expanduser(pattern)):
            is_above = Path(os.path.abspath(self.root.path)).is_relative_to(os.path.abspath(path))
            if not found and not is_above and os.path.lexists(path):
                found = matching(files, own := self.inventory.include(path))
                self._paths |= {name: own} if name != "exclude" else {}
        if not found:
            raise UnmatchedError(self.root.path, name, pattern, "file or folder")
        return dict.fromkeys(found)

    def _sort_others(self) -> None:
        # A file named after an image describes only that image, unless the name is like "train".
        stems = {file.stem for file in self.inventory.images} - {*SPLITS, "labels"}
        for file in self.inventory.others:
            is_asked = file in self.asked_tables
            if file.suffix == ".npz" or idx.role_of(file.name) or cifar.is_batch(file.name):
                self.arrays.append(file)
            elif file.stem in stems and not is_asked:
                self._sidecars.append(file)
            elif letters(file.stem) & GUESSES and not is_asked:
                cause = "it has guesses, by its name, and not labels"
                self.faults[file] = DataError(f"{file.path}: {cause}")
            elif file.suffix in cells.SUFFIXES or (is_asked and file.suffix not in _UNREAD):
                self._read_table(file)

    def _read_table(self, file: File) -> None:
        try:
            sample, rest = tables.start_of(file, self.options.encoding)
            if file.suffix not in cells.JSON_SUFFIXES and pixel_rows.are_pixels(sample):
                self.arrays.append(file)
            else:
                self.tables.append(tables.read(file, sample, rest, self.find, self.options))
        except tables.UnrelatedError as error:
            self.faults[file] = error
        except DataError as error:
            self.faults[file] = error
            self.tables += filter(None, [tables.broken(file, error, self.find)])

    @staticmethod
    def claims_labels(file: File) -> bool:
        """Whether its name says that it has labels, as labels.csv and train.csv do."""
        return bool(split_in(file.stem) or letters(file.stem) & {"label", "labels"})

    @property
    def asked_roles(self) -> list[Roles]:
        """The tables that the options name, by their paths or by a column."""
        found = self.roles
        if self.asked_tables:
            found = [own for own in found if own.table.file in self.asked_tables]
        if self.options.label_column and self.options.labels != NAMES:
            return [own for own in found if own.asked is not None or own.table.problem]
        return found if self.asked_tables else []

    @property
    def asks_for_classes(self) -> bool:
        options, asked = self.options, self.asked_roles
        if any(own.asked in own.masks + own.runs for own in asked):
            return False
        is_plain = bool(asked) and not any(own.masks or own.runs for own in asked)
        is_named = options.labels in (FOLDERS, NAMES)
        return is_plain or is_named or bool(options.class_level or options.label_column)

    def with_masks(self) -> Labelling | None:
        """The masks that tables list or, failing those, that pair with the images by name."""
        found = None
        for own in self.asked_roles or self.roles if not self.options.masks else ():
            if more := listed_labels.masks(own, self.find):
                found = found.joined(more) if found else more
        by_name = self.pairing.found if self.options.masks or not self.only else None
        if found and by_name and not self.asked_roles:
            is_runs = not all(isinstance(mask, File) for mask in found.labels.values())
            return by_name if is_runs or 2 * len(found.labels) < len(by_name.labels) else found
        return found or by_name

    def a_column(self) -> str:
        titles = dict.fromkeys(title for table in self.tables for title in table.header if title)
        found = f"; those have {listed(titles, 20)}" if titles else ""
        return f"column of a table of the images{found}"

    def annotations(self) -> list[File]:
        """Files that may well have labels, in a form that Plait does not read."""
        unread = [file for file in self.inventory.others if file.suffix in _UNREAD]
        as_json = [file for file in self.faults if file.suffix in cells.JSON_SUFFIXES]
        return list(dict.fromkeys([*unread, *as_json, *self._sidecars]))

    def account(self, reading: Reading, roles: Iterable[object], reason: str) -> None:
        """Gives the reading a reason for each image and table that has no role."""
        done, wanted, reading.paths = set(roles), set(self.wanted), self._paths
        # The folder of a lone table may hold anything.
        used = {file.folder for file in done if isinstance(file, File)}
        for file in self.inventory.images:
            if file not in done and (not self.only or file.folder in used):
                own = reason if file in wanted else "not asked for"
                reading.leave([file], "masks" if file in self.masks else own)
        reading.leave(self._excluded, "excluded")
        listing = {table.file: table for table in self.tables}
        for file in dict.fromkeys([*listing, *self.arrays, *self.faults, *self.annotations()]):
            if file not in done:
                reading.leave([file], self._why_unused(file, listing.get(file)))

    def _why_unused(self, file: File, table: tables.Table | None) -> str:
        if table and table.problem:
            return str(table.problem).removeprefix(f"{file.path}: ")
        if table:
            return "a table that the reading does not need"
        if file in self.arrays:
            return "other arrays"
        return "in a format that Plait does not read" if file.suffix in _WORKBOOKS else UNRELATED
