"""Choosing where the images' classes come from: folders, tables or the files' names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import CLASSIFICATION, Choice, UnmatchedError, advice, refusal
from plait.data.readers import columns, folders, names, words
from plait.data.readers.inventory import File
from plait.data.readers.listed_labels import Columns
from plait.data.readers.reading import Labelling
from plait.data.readers.survey import Survey


class Classes:
    """After `read`, `is_stated` tells whether a table says outright that there are classes."""

    def __init__(self, survey: Survey, images: Sequence[File], known: Collection[str]) -> None:
        self._survey, self._options, self._images, self._known = (
            survey,
            survey.options,
            images,
            known,
        )
        self._tables = [own for own in survey.columns if own.candidates or own.table.problem]
        self.is_stated = False

    def read(self) -> Labelling | None:
        survey, options = self._survey, self._options
        if options.labels == names.NAMES:
            return names.read(survey.root, self._images, options)
        if survey.asked_tables or options.label_column:
            return self._as_asked()
        by_folders = folders.read(survey.root, self._images, options, self._known)
        is_asked = options.labels == folders.FOLDERS or options.class_level
        if by_folders.labels and is_asked:
            return self._extended(by_folders)
        if not by_folders.problem and not folders.is_plain(by_folders):
            return self._beside_folders(by_folders)
        by_names = names.read(survey.root, self._images, options)
        tables = [own for own in self._tables if self._may_lead(own)]
        if any(not own.table.header and own.agreeing(by_names.labels) for own in tables):
            self.is_stated = True
            return by_names
        if likely := [
            own for own in tables if own.could_label or own.table.problem or self._claims(own)
        ]:
            return self._from_tables(likely)
        is_nested = bool(by_folders.problem) and not folders.is_plain(by_folders)
        if by_names.labels and not is_nested and not (set(by_folders.classes) & set(self._known)):
            return self._checked(by_names)
        if (
            tables
            and not is_nested
            and (len(by_folders.classes) < 2 or any(x.telling for x in tables))
        ):
            return self._from_tables(tables)
        return self._extended(by_folders) if by_folders.labels else None

    def _claims(self, own: Columns) -> bool:
        has_some = bool(own.telling or own.table.problem) or len(own.candidates) == 1
        return has_some and self._survey.claims_labels(own.table.file)

    def _may_lead(self, own: Columns) -> bool:
        """Not if it names few images, as a list of classes by their numbers may seem to."""
        near = {file.folder for file, _ in own.table.listed()}
        is_most = 2 * own.table.length >= sum(len(folder.images) for folder in near)
        is_real = own.table.rows and "." in own.table.rows[0].cells[own.table.column]
        return bool(
            is_most or is_real or own.titled is not None or words.split_in(own.table.file.stem)
        )

    def _as_asked(self) -> Labelling | None:
        survey, column = self._survey, self._options.label_column
        asked = survey.asked_columns
        if asked := [own for own in asked if own in self._tables or own.asked is not None]:
            # A table that cannot be read may lack the column, so it counts only if none has it.
            whole = [own for own in asked if not own.table.problem or self._claims(own)]
            return self._from_tables(whole or asked)
        if any(file in survey.asked_tables or not survey.asked_tables for file in survey.arrays):
            return None
        if column and not any(file in survey.faults for file in survey.asked_tables):
            raise UnmatchedError(survey.root.path, "label_column", column, survey.a_column())
        file = next(iter(survey.asked_tables))
        raise survey.faults.get(file, DataError(f"{file.path}: it is no table of files and labels"))

    def _checked(self, by_names: Labelling) -> Labelling:
        """Names are the weakest sign of classes, so anything else that may have labels counts."""
        survey = self._survey
        claims = [f for f in survey.faults if survey.claims_labels(f) and f.suffix != ".txt"]
        if (others := claims + survey.annotations()) and self._options.task != CLASSIFICATION:
            cause = (
                f"the files' names give the classes {listed(by_names.classes, 4)}, but the labels "
                f"could be in {listed(others, 3)}, from which Plait reads none"
            )
            by_names.problem = refusal(survey.root.path, cause, by_names.choice)
        return self._extended(by_names)

    def _beside_folders(self, found: Labelling) -> Labelling:
        """Tables that list most images may agree with the folders, overrule or rival them."""
        families = defaultdict[frozenset[str], list[Columns]](list)
        for own in self._tables:
            families[words.letters(own.table.file.name).difference(words.SPLITS)].append(own)
        # Folders that differ only by number, such as site1 and site2, say little.
        is_series = len({words.letters(name) for name in found.classes} | {frozenset()}) == 2
        for family in families.values():
            lengths = [self._overlap(own, found) for own in family]
            if 2 * sum(lengths) < len(found.labels):
                continue
            others = [own for own in family if self._differs(own, found, is_series)]
            if any(map(self._overrules, others)) or self._names_better(family[0], found):
                return self._with_choice(self._from_tables(family), found.choice)
            if others and self._options.task != CLASSIFICATION:
                found.problem = self._rivalry(others[0], found)
        return self._extended(found)

    @staticmethod
    def _overlap(own: Columns, found: Labelling) -> int:
        table = own.table
        return table.length if table.problem else sum(f in found.labels for f, _ in table.listed())

    @staticmethod
    def _differs(own: Columns, found: Labelling, is_series: bool) -> bool:
        if own.table.problem:
            return True
        agreeing = own.agreeing(found.labels)
        if own.is_one_hot or own.titled is not None:
            theirs = own.classes().labels
            pairs = {(x, found.labels[file]) for file, x in theirs.items() if file in found.labels}
            is_same = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
            return not is_same and own.titled not in agreeing
        return not agreeing and (own.could_label or (is_series and bool(own.telling)))

    def _overrules(self, own: Columns) -> bool:
        is_named = bool(words.letters(own.table.file.stem) & {"label", "labels"})
        is_titled = own.titled is not None or own.is_one_hot or own.table.problem is not None
        return is_named or (is_titled and self._survey.claims_labels(own.table.file))

    def _names_better(self, own: Columns, found: Labelling) -> bool:
        """Whether a table of labels has words for the folders' codes, or the model's own names."""
        if not (own.is_sure and self._claims(own)) or (theirs := own.classes()).problem:
            return False
        if self._known:
            return set(theirs.classes) <= set(self._known) and not {*found.classes} & {*self._known}
        is_worded = not any(map(columns.is_number, theirs.classes)) and len(theirs.classes) > 1
        return is_worded and not set(theirs.classes) & set(found.classes) and self._overrules(own)

    @staticmethod
    def _with_choice(found: Labelling, other: Choice) -> Labelling:
        if found.problem:
            found.problem = DataError(f"{found.problem}{advice([other])}")
        return found

    def _rivalry(self, own: Columns, found: Labelling) -> DataError:
        if own.table.problem:
            return DataError(f"{own.table.problem}{advice([found.choice])}")
        theirs = [own.classes().choice] if own.is_sure else own.choices(own.rivals() or own.telling)
        cause = (
            f"the classes could be the folders {listed(found.classes, 4)}, or be in "
            f"{own.table.file}, which sorts the images in another way"
        )
        return refusal(self._survey.root.path, cause, found.choice, *theirs)

    def _from_tables(self, tables: Sequence[Columns]) -> Labelling:
        def rank(own: Columns) -> tuple[bool, bool, bool]:
            is_late = _split_of(own) in (words.VALIDATION, words.TEST)
            return not is_late, self._claims(own), own.titled is not None or own.is_one_hot

        first, *others = sorted(tables, key=lambda own: (rank(own), own.table.length), reverse=True)
        found = first.classes(first.among(self._known))
        self.is_stated = not first.runs and (rank(first)[2] or self._overrules(first))
        for own in (own for own in others if rank(own) == rank(first) and not found.problem):
            is_same = 2 * self._overlap(own, found) > len(found.labels) and not own.table.problem
            if is_same and own.could_label and self._differs(own, found, False):
                names = listed(x.table.file for x in (first, own))
                choices = [_apart(first, own), _apart(own, first)]
                found.problem = refusal(
                    self._survey.root.path, f"the labels could be in {names}", *choices
                )
        title = first.table.title(first.used) if first.used is not None else None
        return self._extended(found, others, title)

    def _extended(
        self, found: Labelling, kin: Sequence[Columns] = (), title: str | None = None
    ) -> Labelling:
        """With the labels that tables give to other images, such as those of another split."""
        meanings = {
            str(int(name)): name for name in found.classes if name.isdecimal() and len(name) < 19
        }
        late = [own for own in self._tables if _split_of(own) in (words.VALIDATION, words.TEST)]
        for own in self._tables if late and not found.tables else ():
            if own.titled is not None or own.is_sure:
                for values in own.agreeing(found.labels).values():
                    meanings |= values
        for own in dict.fromkeys([*kin, *late]):
            table = own.table
            if found.problem or table.file in found.tables:
                continue
            if table.problem:
                found.problem = table.problem if self._claims(own) else None
            elif 2 * self._overlap(own, found) <= table.length and any(table.images):
                self._add(found, own, title, meanings)
        return found

    def _add(
        self, found: Labelling, own: Columns, title: str | None, meanings: dict[str, str]
    ) -> None:
        header, classes = own.table.header, found.classes
        column = header.index(title) if title in header else None
        if column is None and own.titled is None:
            column = own.among({*classes, *meanings})
        is_fit = column is not None or own.titled is not None or own.is_one_hot
        if not is_fit and not (found.tables and self._claims(own) and own.telling):
            return
        more = own.classes(column)
        if _split_of(own) == words.TEST and not more.problem and _is_placeholder(more, classes):
            found.unused[own.table.file] = "one label for all its test images, as in a blank form"
            return
        more.labels = {
            file: x if x in classes else meanings.get(x, x) for file, x in more.labels.items()
        }
        found.joined(more)


def _split_of(own: Columns) -> str | None:
    first = next(own.table.listed(), None)
    return (
        words.split_in(own.table.file.stem) or (first[0] if first else own.table.file).folder.split
    )


def _is_placeholder(more: Labelling, classes: Sequence[str]) -> bool:
    return len(more.classes) == 1 < len(classes) and len(more.labels) > 2 * len(classes)


def _apart(own: Columns, other: Columns) -> Choice:
    wish, option = own.classes().choice
    is_clear = option != other.classes().option
    return wish, option if is_clear else {"labels": f"./{own.table.file}"}
