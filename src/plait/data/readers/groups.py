"""The groups of samples, such as patients, that must each stay on one side of a split."""

from plait.data.options import NONE, UnmatchedError
from plait.data.readers import names, values, words
from plait.data.readers.inventory import File
from plait.data.readers.reading import Labelling
from plait.data.readers.survey import Survey


def groups_of(survey: Survey, chosen: Labelling) -> tuple[dict[File, str], str | None]:
    """Each sample's group, and where the groups come from, such as "column patient"."""
    asked, files = survey.options.group_column, list(chosen.labels)
    if asked == NONE:
        return {}, None
    found, title = dict[File, str](), None
    for own in survey.roles:
        if (column := own.group if asked else own.likely_group) is not None:
            for file, cell in own.table.values(column).items():
                if not values.is_missing(cell):
                    found.setdefault(file, words.folded(cell))
            title = title or f"column {own.table.title(column)}"
            chosen.tables.append(own.table.file)
    if asked and not title:
        if asked == "folder":
            return {file: _own_folder(file) for file in files}, "folder"
        for table in (table for table in survey.tables if table.problem):
            raise survey.faults[table.file]
        if not asked.isdigit():
            raise UnmatchedError(survey.root.path, "group_column", asked, survey.a_column())
        found, title = names.by_piece(survey.root, files, "group_column", asked), f"piece {asked}"
    return found, title


def _own_folder(file: File) -> str:
    """The nearest folder above the file that is neither a split nor named like "images"."""
    line = [x for x in file.folder.line() if not x.is_split]
    own = [x.name for x in line if not words.is_made_of(x.name, words.HOLDERS | words.IMAGES)]
    return own[-1] if own else ""
