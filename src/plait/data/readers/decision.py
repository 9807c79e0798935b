"""Taking the one reading that explains a data set's files.

The files are listed once. Masks, tables, folders and names each offer a labelling of the images.
The options choose among those, and a choice that stays unclear is refused.
"""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from plait.core.errors import DataError
from plait.core.notices import listed
from plait.data.options import (
    CLASSIFICATION,
    MULTILABEL,
    REGRESSION,
    SEGMENTATION,
    Choice,
    Options,
    refusal,
)
from plait.data.readers import arrays, folders, names, several, splits, values
from plait.data.readers.classes import Classes
from plait.data.readers.groups import groups_of
from plait.data.readers.inventory import File
from plait.data.readers.pairs import Proof
from plait.data.readers.reading import WHOLE, Labelling, Part, Reading
from plait.data.readers.survey import Survey

EXPECTED = "class folders of images, images with labels or masks, or CSV, IDX, .npz or CIFAR files"
# With masks for less than this share of its images, a set that has classes is read by those.
_FEW_MASKS = 0.1


def read(path: Path, options: Options, known: Collection[str] = ()) -> Reading:
    """`known` has a trained model's classes, which help to find the labels if the files do not."""
    try:
        reading = _read(path, options, known)
    except values.OtherTaskError as error:
        if options.task:
            raise
        reading = _read(path, options := dataclasses.replace(options, task=error.task), known)
    if options.more_columns and not all(part.task for part in reading.parts.values()):
        choices: list[Choice] = [
            ("for tags", {"task": MULTILABEL}),
            ("for values", {"task": REGRESSION}),
        ]
        raise refusal(path, "several columns of labels need a table of files, and a task", *choices)
    for name, part in reading.parts.items() if options.task in (MULTILABEL, REGRESSION) else ():
        if options.task and not part.task and not part.has_masks:
            reading.parts[name] = several.converted(part, options.task, known, options.ignore or ())
    return reading


def _read(path: Path, options: Options, known: Collection[str]) -> Reading:
    if not os.path.lexists(path):
        raise DataError(f"{path}: there is no such folder or file; expected {EXPECTED}")
    if not os.path.isdir(path):
        return arrays.read_file(path, options) or _from_one_table(path, options, known)
    survey = Survey(path, options)
    chosen, stored = _labelling(survey, known), arrays.candidates(survey)
    if stored and (not chosen or _prefers_arrays(survey, chosen, stored)):
        reading = arrays.read(survey, stored)
        survey.account(reading, [file for own in stored for file in own.files], "beside the arrays")
        return reading
    if not chosen:
        raise _unlabelled(survey)
    return _completed(survey, chosen, path)


def _from_one_table(path: Path, options: Options, known: Collection[str]) -> Reading:
    """The table's folder may hold far more, so it is searched only if a listed file is missing."""
    options = dataclasses.replace(options, labels=f"./{path.name}")
    survey = Survey(path.parent, options, only=path.name, is_searched=False)
    if not survey.tables or not survey.tables[0].images or not all(survey.tables[0].images):
        survey = Survey(path.parent, options, only=path.name)
    if not (
        chosen := _labelling(survey, known if options.task in (MULTILABEL, REGRESSION) else ())
    ):
        unlabelled = DataError(f"{path}: it lists files, and no labels")
        raise next(iter(survey.faults.values()), unlabelled)
    return _completed(survey, chosen, path)


def _labelling(survey: Survey, known: Collection[str]) -> Labelling | None:
    options, masks = survey.options, survey.with_masks()
    if options.task == SEGMENTATION or options.masks or options.mask_values:
        if not masks and (survey.masks or not survey.arrays):
            raise _unpaired(survey)
        return masks
    if options.task == CLASSIFICATION:
        return _as_classes(survey, known)
    if options.task:  # Folders or the files' names may be tags or numbers too.
        return several.read(survey, options.task, known) or _as_classes(survey, ())
    classes = Classes(survey, survey.photos, known)
    if survey.asks_for_classes or not masks:
        return classes.read()
    found = None if survey.asked_roles else classes.read()
    if found and not found.problem and not folders.is_plain(found):
        if len(masks.labels) < _FEW_MASKS * len(found.labels):
            return _as_classes(survey, known)
        if classes.is_stated or _are_classes_too(found, masks):
            if survey.pairing.proof == Proof.NAMES and not masks.tables:
                return found
            raise refusal(
                survey.root.path,
                f"it has both {masks.layout}, and {found.layout}: {listed(found.classes, 4)}",
                ("for the masks", {"task": SEGMENTATION}),
                ("for the classes", {"task": CLASSIFICATION}),
            )
    return masks


def _as_classes(survey: Survey, known: Collection[str]) -> Labelling | None:
    """Files that merely look like masks count as samples. All do, if the rest have one class."""
    tried = []
    if survey.pairing.proof not in (Proof.CONTENT, Proof.DOUBT) or survey.tables:
        tried.append(Classes(survey, survey.photos, known).read())
    if survey.masks and not (tried and tried[0] and len(tried[0].classes) > 1):
        tried.insert(0, Classes(survey, survey.wanted, known).read())
    return next(filter(None, tried), None)


def _are_classes_too(found: Labelling, masks: Labelling) -> bool:
    """Whether class folders hold the masks too, or most of their images have none.

    Folders with numbers in their names are cases or patients.
    """
    if found.option != {"labels": folders.FOLDERS}:
        return False
    image, mask = next(iter(masks.labels.items()))
    shared = set(image.folder.line()) & set(getattr(mask, "folder", image.folder).line())
    is_inside = found.labels.get(image) in [folder.name for folder in shared]
    is_numbered = any(re.search(r"\d", name) for name in found.classes)
    return (is_inside and not is_numbered) or 2 * len(masks.labels) < len(found.labels)


def _prefers_arrays(survey: Survey, chosen: Labelling, stored: Sequence[arrays.Stored]) -> bool:
    if survey.options.labels:
        return any(file in survey.asked_tables for own in stored for file in own.files)
    if not (named := [own for own in stored if own.is_named]) or survey.asks_for_classes:
        return False
    if chosen.problem or (chosen.task == CLASSIFICATION and folders.is_plain(chosen)):
        return True
    if chosen.task == SEGMENTATION and survey.options.task == SEGMENTATION:
        return False
    cause = f"it has both {chosen.layout}, and images in {named[0].files[0]}"
    raise refusal(survey.root.path, cause, chosen.choice, named[0].choice)


def _unpaired(survey: Survey) -> DataError:
    if survey.masks:
        mask = next(file for file in survey.inventory.images if file in survey.masks)
        cause = f"no mask here has the name of an image; {mask.name} is one, and has none"
        choice: Choice = "if these are no masks, but a class", {"task": CLASSIFICATION}
        is_class = not survey.options.masks and mask.folder.parent is survey.root
        return refusal(mask.folder.path, cause, *[choice] * is_class)
    filled = [folder for folder in survey.root.walk() if folder.images]
    choices: list[Choice] = [
        (f"if they are in {own.name}", {"masks": "/".join((".", *own.route))})
        for own in (filled if len(filled) > 1 else ())
    ]
    return refusal(survey.root.path, "no files look like masks that pair with its images", *choices)


def _unlabelled(survey: Survey) -> DataError:
    path, images = survey.root.path, survey.inventory.images
    for file, fault in survey.faults.items():
        is_claimed = survey.claims_labels(file) or file.stem.lower() == "metadata"
        if (file.suffix != ".txt" and is_claimed) or (file.suffix == ".csv" and not images):
            return fault
    if not images:
        return DataError(f"{path}: there is no data set here; expected {EXPECTED}")
    if survey.masks:
        return _unpaired(survey)
    cause = (
        "its images have no labels; put them in a folder per class, list them with their labels in "
        "a CSV file, or give each a mask"
    )
    if survey.tables:
        cause += f". No column of {listed((x.file for x in survey.tables), 3)} has any"
    if notes := survey.annotations():
        cause += f". Plait cannot read labels from {listed(notes, 3)}"
    choices = list[Choice]()
    for own in survey.roles:
        columns = *own.others, own.likely_group, own.table.split_column
        choices += own.choices([n for n in columns if n is not None])
    return refusal(path, cause, *choices, *names.piece_choices(survey.photos))


def _completed(survey: Survey, chosen: Labelling, origin: Path) -> Reading:
    """The reading: each sample gets its split and group, and each unused file a reason."""
    if chosen.problem:
        raise chosen.problem
    options, wanted = survey.options, set(survey.wanted)
    ignored = options.ignore if options.ignore and chosen.task == CLASSIFICATION else ()
    chosen.unused |= {f: "in an ignored class" for f, x in chosen.labels.items() if x in ignored}
    chosen.labels = {
        file: label
        for file, label in chosen.labels.items()
        if label not in ignored and (file in wanted or file not in survey.listed)
    }
    if survey.only:
        given = survey.tables[0].splits() if survey.tables[0].has_split_column else {}
        assigned = {file: given.get(file, WHOLE) for file in chosen.labels}
    else:
        assigned = splits.assigned(chosen, survey.tables, options)
        _check_splits(survey, chosen, assigned)
    if not assigned:
        raise DataError(f"{origin}: the options leave none of its images")
    groups, title = groups_of(survey, chosen)
    members = defaultdict[str, list[File]](list)
    for file, split in assigned.items():
        members[split].append(file)
    reading = Reading(chosen.layout, {}, list(chosen.skipped.values()), grouped_by=title)
    for split, files in members.items():
        reading.parts[split] = part = _part(origin, files, chosen)
        if groups:
            part.groups = [groups.get(file, "") for file in files]
    masks = [label for file in assigned if isinstance(label := chosen.labels[file], File)]
    for file, reason in chosen.unused.items():
        reading.leave([file] * (file not in assigned and file in survey.listed), reason)
    roles = [*assigned, *masks, *chosen.tables, *chosen.unused, *chosen.skipped]
    survey.account(reading, roles, "without a label")
    return reading


def _check_splits(survey: Survey, chosen: Labelling, assigned: Collection[File]) -> None:
    twins = [] if survey.options.splits else splits.twins({f: chosen.labels[f] for f in assigned})
    if twins:
        raise refusal(
            twins[0].path.parent,
            f"of {listed(twin.name for twin in twins)}, two could be the same split",
            ("to join them", {"splits": folders.FOLDERS}),
            *((f"to leave out {x.name}", {"exclude": "/".join((".", *x.route))}) for x in twins),
        )


def _part(origin: Path, files: Sequence[File], chosen: Labelling) -> Part:
    paths, labels = [file.path for file in files], [chosen.labels[file] for file in files]
    if chosen.task == CLASSIFICATION:
        return Part.named(origin, paths, labels)
    if chosen.task == MULTILABEL:
        return Part.tagged(origin, paths, labels)
    if chosen.task == REGRESSION:
        return Part(origin, paths, np.array(labels, np.float64), chosen.names, task=REGRESSION)
    return Part(origin, paths, [x.path for x in labels] if isinstance(labels[0], File) else labels)
