"""Choosing where the images' classes come from: folders, tables or the files' names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, Choice, UnmatchedError, advice, refusal
from plait.data.readers import columns, folders, listed_labels, names, values, words
from plait.data.readers.inventory import File
from plait.data.readers.reading import Labelling
from plait.data.readers.roles import Roles
from plait.data.readers.survey import Survey

# A table that lists fewer images than this may match their names only by chance.
_FEW_ROWS = 4
# A table and its column of labels, which is None for one-hot columns.
_Column = tuple[Roles, int | None]


class Classes:
    """After `read`, `is_stated` tells whether a table says outright that there are classes."""

    def __init__(self, survey: Survey, images: Sequence[File], known: Collection[str]) -> None:
        self._survey, self._options = survey, survey.options
        self._images, self._known = images, known
        self._tables = [own for own in survey.roles if own.candidates or own.table.problem]
        self.is_stated = False

    def read(self) -> Labelling | None:
        survey, options = self._survey, self._options
        if options.labels == names.NAMES:
            return names.read(survey.root, self._images, options)
        if survey.asked_tables or options.label_column:
            return self._as_asked()
        by_folders = folders.read(survey.root, self._images, options, self._known)
        if by_folders.labels and (options.labels == folders.FOLDERS or options.class_level):
            return self._extended(by_folders)
        if not by_folders.problem and not folders.is_plain(by_folders):
            return self._beside_folders(by_folders)
        return self._without_clear_folders(by_folders)

    def _without_clear_folders(self, by_folders: Labelling) -> Labelling | None:
        """Tries the other sources of classes, the most trustworthy first."""
        by_names = names.read(self._survey.root, self._images, self._options)
        tables = [own for own in self._tables if _may_lead(own)]
        if any(not own.table.header and own.agreeing(by_names.labels) for own in tables):
            self.is_stated = True
            return by_names
        if likely := [x for x in tables if x.could_label or x.table.problem or self._claims(x)]:
            return self._from_tables(likely)
        if not folders.is_plain(by_folders):
            return by_folders
        if by_names.labels and not set(by_folders.classes) & set(self._known):
            return self._checked(by_names, "files' names")
        if tables and (len(by_folders.classes) < 2 or any(own.telling for own in tables)):
            return self._from_tables(tables)
        is_lone = len(by_folders.classes) == 1 and not self._known and not self._options.task
        if is_lone and (pieces := names.piece_choices(self._images)):
            cause = f"its only class would be the folder {by_folders.classes[0]!r}"
            by_folders.problem = refusal(self._survey.root.path, cause, *pieces, folders.AS_CLASSES)
        elif len(by_folders.classes) > 1 and not by_folders.problem:
            return self._checked(by_folders, "folders")
        return self._extended(by_folders) if by_folders.labels else None

    def _claims(self, own: Roles) -> bool:
        has_some = bool(own.telling or own.table.problem) or len(own.candidates) == 1
        return has_some and self._survey.claims_labels(own.table.file)

    def _as_asked(self) -> Labelling | None:
        survey, column = self._survey, self._options.label_column
        if asked := [x for x in survey.asked_roles if x in self._tables or x.asked is not None]:
            # A table that cannot be read may lack the column, so it counts only if none has it.
            whole = [own for own in asked if not own.table.problem or self._claims(own)]
            return self._from_tables(whole or asked)
        if any(file in survey.asked_tables or not survey.asked_tables for file in survey.arrays):
            return None
        if column and not any(file in survey.faults for file in survey.asked_tables):
            raise UnmatchedError(survey.root.path, "label_column", column, survey.a_column())
        file = next(iter(survey.asked_tables))
        raise survey.faults.get(file, DataError(f"{file.path}: it is no table of files and labels"))

    def _checked(self, weak: Labelling, what: str) -> Labelling:
        """Folders and names are weak evidence, so a file that may have labels raises a doubt."""
        survey = self._survey
        claims = [f for f in survey.faults if survey.claims_labels(f) and f.suffix != ".txt"]
        if (others := claims + survey.annotations()) and self._options.task != CLASSIFICATION:
            cause = (
                f"the {what} give the classes {listed(weak.classes, 4)}, but the labels "
                f"could be in {listed(others, 3)}, from which Plait reads none"
            )
            weak.problem = refusal(survey.root.path, cause, weak.choice)
        return self._extended(weak)

    def _beside_folders(self, found: Labelling) -> Labelling:
        """Tables that list the images may agree with the folders, overrule them or rival them."""
        families = defaultdict[object, list[Roles]](list)
        for own in self._tables:
            name = words.letters(own.table.file.name).difference(words.SPLITS)
            families[tuple(own.table.header) or name].append(own)
        # Folders that differ only by number, such as site1 and site2, say little.
        is_series = len(set(map(words.letters, found.classes))) == 1
        for family in families.values():
            count = sum(_overlap(own, found) for own in family)
            is_most = 2 * count >= len(found.labels)
            if not is_most and (count < _FEW_ROWS or not family[0].is_stated):
                continue
            others = [own for own in family if _differs(own, found, is_series)]
            if is_most and (any(map(self._overrules, others)) or self._has_names(family[0], found)):
                by_tables = self._from_tables(family)
                by_tables.problem = by_tables.problem and _advised(by_tables.problem, found.choice)
                return by_tables
            if others and self._options.task != CLASSIFICATION:
                found.problem = self._rivalry(others[0], found, len(family) > 1)
        return self._extended(found)

    def _overrules(self, own: Roles) -> bool:
        is_named = bool(words.letters(own.table.file.stem) & {"label", "labels"})
        is_stated = own.is_stated or own.table.problem is not None
        return is_named or (is_stated and self._survey.claims_labels(own.table.file))

    def _has_names(self, own: Roles, found: Labelling) -> bool:
        """Whether a table of labels has words for the folders' codes, or the model's own names."""
        if not (own.is_sure and self._claims(own)):
            return False
        if (by_table := listed_labels.classes(own)).problem:
            return False
        theirs, ours = set(by_table.classes), set(found.classes)
        if self._known:
            return theirs <= set(self._known) and ours.isdisjoint(self._known)
        is_worded = len(theirs) > 1 and not any(map(values.is_number, theirs))
        return is_worded and ours.isdisjoint(theirs) and self._overrules(own)

    def _rivalry(self, own: Roles, found: Labelling, has_kin: bool) -> DataError:
        by_table, column = listed_labels.classes(own), listed_labels.column_of(own)
        if by_table.problem and (own.is_sure or not own.rivals or len(own.flags) > 2):
            return _advised(by_table.problem, found.choice)
        theirs = [by_table.choice] if own.is_sure else own.choices(own.rivals)
        theirs = own.choices([column]) if has_kin and column is not None else theirs
        cause = (
            f"the classes could be the folders {listed(found.classes, 4)}, or be in "
            f"{own.table.file}, which sorts the images in another way"
        )
        return refusal(self._survey.root.path, cause, found.choice, *theirs)

    def _from_tables(self, tables: Sequence[Roles]) -> Labelling:
        def rank(own: Roles) -> tuple[bool, bool, bool]:
            return not is_late(own), self._claims(own), own.is_stated

        first, *others = sorted(tables, key=lambda own: (rank(own), own.table.length), reverse=True)
        likely = first.among(self._known)
        found = listed_labels.classes(first, likely)
        self.is_stated = not first.runs and (first.is_stated or self._overrules(first))
        for own in (own for own in others if rank(own) == rank(first) and not found.problem):
            is_same = 2 * _overlap(own, found) > len(found.labels) and not own.table.problem
            if is_same and own.could_label and _differs(own, found, is_series=False):
                cause = f"the labels could be in {listed(x.table.file for x in (first, own))}"
                choices = _apart(first, own), _apart(own, first)
                found.problem = refusal(self._survey.root.path, cause, *choices)
        return self._extended(found, others, (first, listed_labels.column_of(first, likely)))

    def _extended(
        self, found: Labelling, kin: Sequence[Roles] = (), model: _Column | None = None
    ) -> Labelling:
        """Adds the labels that tables give to other images, such as those of another split.

        `model` is the table and the column that the labels so far came from.
        """
        meanings = {name.lstrip("0") or "0": name for name in found.classes if name.isdecimal()}
        classes = set(found.classes)
        late = list(filter(is_late, self._tables))
        for own in self._tables if late and not model else ():
            for more in own.agreeing(found.labels).values() if own.is_sure else ():
                meanings |= more
        for own in dict.fromkeys([*kin, *late]):
            table = own.table
            if found.problem or table.file in found.tables:
                continue
            if table.problem:
                found.problem = table.problem if self._claims(own) else None
            elif 2 * _overlap(own, found) <= table.length and any(table.images):
                if not (more_labels := self._continuation(own, {*classes, *meanings}, model)):
                    continue
                if _is_placeholder(own, more_labels, classes):
                    found.unused[table.file] = "one label for all test images, as in a blank form"
                    continue
                pairs = more_labels.labels.items()
                more_labels.labels = {
                    f: x if x in classes else meanings.get(x, x) for f, x in pairs
                }
                found.joined(more_labels)
                classes.update(more_labels.labels.values())
        return found

    def _continuation(
        self, own: Roles, classes: Collection[str], model: _Column | None
    ) -> Labelling | None:
        """The labels in a further table. None if it has none, as a competition's test table."""
        if model and model[0].table.header and own.table.header:
            first, column = model
            title = [] if column is None else [columns.plain(first.table.title(column))]
            if (same := columns.titled(own.table.header, title)) is not None:
                return listed_labels.classes(own, same)
            is_new = own.titled is None or own.table.title(own.titled) not in first.table.header
            return listed_labels.classes(own) if own.is_stated and is_new else None
        likely = own.among(classes)
        is_only = len(own.telling) == 1 and self._claims(own)
        if is_only and not model:
            is_only = set(map(values.as_label, own.cells(own.telling[0]))) <= set(classes)
        is_fit = likely is not None or own.is_stated or is_only
        return listed_labels.classes(own, likely) if is_fit else None


def _may_lead(own: Roles) -> bool:
    """Whether the table can be the main one. A numbered list of classes may seem to name images."""
    table = own.table
    near = {file.folder for file, _ in table.listed()}
    is_most = 2 * table.length >= sum(len(folder.images) for folder in near)
    is_real = table.rows and "." in table.rows[0].cells[table.column]
    return bool(is_most or is_real or own.titled is not None or words.split_in(table.file.stem))


def _overlap(own: Roles, found: Labelling) -> int:
    table = own.table
    return table.length if table.problem else sum(f in found.labels for f, _ in table.listed())


def _differs(own: Roles, found: Labelling, is_series: bool) -> bool:
    """Whether the table may have other labels for the same images."""
    if own.table.problem:
        return True
    agreeing = own.agreeing(found.labels)
    if own.is_stated:
        theirs = listed_labels.classes(own).labels
        pairs = {(x, found.labels[file]) for file, x in theirs.items() if file in found.labels}
        is_same = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
        return not is_same and own.titled not in agreeing
    if is_series:
        return not agreeing and any(
            len(set(own.cells(n))) > 1 for n in own.telling if own.table.header or own.is_sure
        )
    return not agreeing and own.could_label and not own.is_circumstantial


def _split_of(own: Roles) -> str | None:
    file = next((image for image, _ in own.table.listed()), own.table.file)
    return words.split_in(own.table.file.stem) or file.folder.split


def is_late(own: Roles) -> bool:
    return _split_of(own) in (words.VALIDATION, words.TEST)


def _is_placeholder(own: Roles, more: Labelling, classes: Collection[str]) -> bool:
    is_blank = len(more.classes) == 1 < len(classes) and len(more.labels) > 2 * len(classes)
    return is_blank and _split_of(own) == words.TEST and not more.problem


def _advised(problem: DataError, other: Choice) -> DataError:
    return DataError(f"{problem}{advice([other])}")


def _apart(own: Roles, other: Roles) -> Choice:
    wish, option = listed_labels.classes(own).choice
    is_clear = option != listed_labels.classes(other).option
    return wish, option if is_clear else {"labels": f"./{own.table.file}"}
