"""The splits that a data set gives: by its folders, and by lists of files."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from plait.core.notices import listed
from plait.data.options import NONE, Options, UnmatchedError, refusal, spelled
from plait.data.readers import words
from plait.data.readers.folders import FOLDERS
from plait.data.readers.inventory import File, Folder, matching
from plait.data.readers.names import NAMES
from plait.data.readers.reading import WHOLE, Labelling
from plait.data.readers.tables import Table
from plait.data.readers.words import TRAIN, is_bare, is_made_of, split_in, without_splits

# Lists whose fit is within this share of the best one's could each be the one that is meant.
_CLOSE = 0.9


def mark(folder: Folder, options: Options) -> None:
    """Sets the split of each folder below this one."""
    own = _split_folders(folder)
    if options.splits == FOLDERS:
        own |= {b: split for b in folder.filled if (split := split_in(b.name)) and is_bare(b.name)}
    has_train = TRAIN in own.values()
    for below in folder.folders:
        below.split, below.is_split = own.get(below, folder.split), below in own
        # Beside the splits, a folder with splits of its own is a copy or a sample of the set.
        is_aside = has_train and below not in own and not folder.split
        if (
            not is_aside
            or is_made_of(below.name, words.PLAIN - words.ASIDES)
            or words.letters(below.name) & words.MASKS
        ):
            mark(below, options)


def _split_folders(folder: Folder) -> dict[Folder, str]:
    """The subfolders that are splits, and not classes such as "train" or "test tube"."""
    filled = folder.filled
    named = {below: split for below in filled if (split := split_in(below.name))}
    alike = defaultdict[tuple[str, ...], dict[Folder, str]](dict)
    for below in filled:
        short = [words.SHORT_SPLITS[w] for w in words.words(below.name) if w in words.SHORT_SPLITS]
        rest = without_splits(below.name)
        if split := named.get(below) or (short[0] if rest and short else None):
            alike[rest][below] = split
    paired = {b: s for own in alike.values() if len({*own.values()}) > 1 for b, s in own.items()}
    spoken = named | paired
    others = [b for b in filled if b not in spoken and not is_made_of(b.name, words.PLAIN)]
    sure = paired | {
        below: split
        for below, split in named.items()
        if is_bare(below.name) or (below.filled and not others)
    }
    if len(set(sure.values())) > 1:
        return named | sure
    if folder.split:  # Such as train/train, which may also be the only class that is left.
        sure |= {below: named[below] for below in named if below.name == folder.name}
        return {b: s for b, s in sure.items() if s == folder.split and not others}
    if not others and len(named) == len(sure):
        return sure
    inner = {x.name for below in sure for x in below.filled if not words.is_date(x.name)}
    if inner and inner <= {below.name for below in others}:
        return sure
    # If the other folders are laid out like this one, it is just one more class.
    is_class = any(below.filled for below in others) or (TRAIN in sure.values() and len(others) > 1)
    return sure if len(inner) > 1 and not is_class else {}


def twins(labels: Mapping[File, object]) -> list[Folder]:
    """Folders side by side that are one split by different names, such as test and test_noisy."""
    found = defaultdict[tuple[Folder | None, str | None], dict[frozenset[str], Folder]](dict)
    for folder, label in {file.folder: label for file, label in labels.items()}.items():
        for above in filter(lambda above: above.is_split, folder.line()):
            # One such as train_cats is a class.
            if not isinstance(label, str) or words.words(label) != without_splits(above.name):
                found[above.parent, above.split][words.letters(above.name)] = above
    return next((list(own.values()) for own in found.values() if len(own) > 1), [])


def assigned(chosen: Labelling, tables: Sequence[Table], options: Options) -> dict[File, str]:
    """Each sample's split. Tables of labels overrule folders, and lists overrule both.

    `chosen.unused` gets a reason for each sample in no split, and each list that is not followed.
    """
    found: dict[File, str | None] = {file: file.folder.split for file in chosen.labels}
    if options.splits == NONE:
        return dict.fromkeys(found, WHOLE)
    if options.splits != FOLDERS:
        for table in tables:
            if table.file in chosen.tables and not table.has_split_column:
                found |= {file: split for file, split in table.splits().items() if file in found}
        own = _from_lists(chosen, tables, options)
        # Where there is a list for training, nothing else is trained on.
        closed = {TRAIN} & set(own.values())
        found = {f: own.get(f, None if split in closed else split) for f, split in found.items()}
    if not any(found.values()) and chosen.option.get("labels") != NAMES:
        found = _from_names(found)
    given = set(found.values()) - {None}
    rest = WHOLE if not given else None if TRAIN in given else TRAIN
    chosen.unused |= {f: "in none of the splits" for f in found if not (found[f] or rest)}
    return {file: own_split for file, split in found.items() if (own_split := split or rest)}


def _from_names(files: dict[File, str | None]) -> dict[File, str | None]:
    """The splits in names such as train_1.jpg and test_1.jpg, if every name has one."""
    if all(split_in(file.stem) for file in files):
        found = {file: split_in(file.stem) for file in files}
        if {TRAIN} < set(found.values()):
            return found
    return files


def _from_lists(chosen: Labelling, tables: Sequence[Table], options: Options) -> dict[File, str]:
    families = _families([t for t in tables if t.file not in chosen.tables or t.has_split_column])
    if options.splits:
        wanted = matching([table.file for own in families for table in own], options.splits)
        families = [own for own in families if any(table.file in wanted for table in own)]
        if not families and not matching(chosen.tables, options.splits):
            raise UnmatchedError(chosen.layout, "splits", options.splits, "list of a split")
    listings = [{f for t in own for f, _ in t.listed() if f in chosen.labels} for own in families]
    # Each class may have lists of its own.
    if sum(map(len, listings)) == len(set().union(*listings)):
        families = [[table for own in itertools.compress(families, listings) for table in own]]
    fits = []
    for family in families:
        every = _merged(family, chosen)
        own = {file: split for file, split in every.items() if file in chosen.labels}
        rest = sum(f not in own and f.folder.split in (None, TRAIN) for f in chosen.labels)
        is_enough = 2 * rest <= len(chosen.labels) or TRAIN not in own.values()
        if own and (options.splits or (is_enough and 4 * len(own) >= len(every))):
            is_own = any(table.file in chosen.tables for table in family)
            fits.append((is_own + len(own) / len(every.keys() | chosen.labels), family, own))
    if not fits:
        return {}
    best, family, own = max(fits, key=lambda fit: fit[0])
    close = [(tables, theirs) for fit, tables, theirs in fits if fit >= _CLOSE * best]
    if any(own.get(file, split) != split for _, theirs in close for file, split in theirs.items()):
        files = [table.file for tables, _ in close for table in tables]
        if options.splits:
            picks = [(f"for {x[0].file}", {"splits": f"./{x[0].file}"}) for x, _ in close]
            raise refusal(family[0].file.path, f"{listed(files)} give other splits", *picks)
        reason = f"several splits are listed; for one, pass {spelled({'splits': str(files[0])})}"
        chosen.unused |= dict.fromkeys(files, reason)
        return {}
    chosen.tables += [table.file for table in family]
    return own


def _families(tables: Sequence[Table]) -> list[list[Table]]:
    """Lists that differ only in their split, such as train.txt and val.txt, belong together."""
    found = defaultdict[object, list[Table]](list)
    for table in tables:
        file = table.file
        if split_in(file.stem):
            found[without_splits(str(file))].append(table)
        elif table.has_split_column:
            found[file].append(table)
    return list(found.values())


def _merged(family: Sequence[Table], chosen: Labelling) -> dict[File, str]:
    """An image that is listed twice stays in the earlier split, so that it is never scored."""
    joint = [table for table in family if len(words.splits_in(table.file.stem)) > 1]
    order, found = [TRAIN, words.VALIDATION, words.TEST], dict[File, str]()
    for table in (table for table in family if table not in joint):
        for file, split in table.splits().items():
            if (earlier := found.setdefault(file, split)) != split and file in chosen.labels:
                found[file], later = sorted((earlier, split), key=order.index)
                chosen.skipped[f"{file} in {later}"] = (
                    f"{file.path} in the {later} split: the {found[file]} split lists it too"
                )
    # A list such as trainval.txt counts only if no other list gives the training split.
    for table in joint if TRAIN not in found.values() else ():
        found = table.splits() | found
    return found
