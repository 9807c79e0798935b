"""Dividing samples between training and scoring, so that no picture or group is on both sides.

Samples that are the same picture, or in the same group, form a *unit*. Each unit draws a number
from the hashes of its members, and is held out if that is small. So a unit's side depends on
nothing but itself, unless its class would otherwise have no sample on one side.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from plait.core.arrays import Array
from plait.data import identity
from plait.data.options import REGRESSION
from plait.data.readers.words import TEST, TRAIN, VALIDATION
from plait.data.samples import Pool

_HELD_SHARE, _MOST_HELD = 0.1, 3000
# A class with this many units gets one to validate on.
_ENOUGH_TO_HOLD = 3


@dataclass
class Division:
    """`members` has, for each split, the pool that it comes from and which of its samples it has.

    `unscored` says why samples of the given splits are left out. `copies` has the sets of samples
    that are one picture, and `conflicts` the sets among them whose labels differ. `trained_on`
    counts the validation and test samples that are left out because the model has trained on them.
    """

    members: dict[str, tuple[Pool, Array]] = field(default_factory=dict)
    unscored: list[str] = field(default_factory=list)
    copies: list[list[str]] = field(default_factory=list)
    conflicts: list[list[str]] = field(default_factory=list)
    trained_on: int = 0
    is_held_out: bool = False


def divided(pools: Mapping[str, Pool], share: float | None, record: Array) -> Division:
    """`record` has the hashes that the model has trained on. Only a train pool is divided."""
    order = [name for name in (TRAIN, VALIDATION, TEST) if name in pools]
    counts = [len(pools[name].rows) for name in order]
    ends = np.cumsum(counts)
    spans = dict(zip(order, map(slice, ends - counts, ends), strict=True))
    hashes = np.concatenate([pools[name].hashes for name in order])
    groups = [group for name in order for group in pools[name].groups]
    units, found = _units(hashes[:, 0], groups), Division()

    def name_of(n: int) -> str:
        split = order[ends.searchsorted(n, "right")]
        return pools[split].name(n - spans[split].start)

    marks = np.concatenate([pools[name].targets.marks for name in order])
    for same in _copies(hashes[:, 0]):
        found.copies.append(list(map(name_of, same)))
        if len(set(marks[same].tolist())) > 1:
            found.conflicts.append(found.copies[-1])
    by_group = {group: identity.of_text(group) for group in set(groups) - {""}}
    pairs = zip(groups, hashes[:, 0].tolist(), strict=True)
    keys = np.array([by_group.get(group, picture) for group, picture in pairs], np.uint64)
    is_known = identity.recorded(record, np.column_stack([hashes, keys]))
    was_trained = np.isin(units, units[is_known])
    firsts = np.unique(units, return_index=True)[1][units]
    for name, span in spans.items():
        is_later = firsts[span] < span.start
        for n in (span.start + np.flatnonzero(is_later)).tolist():
            tie = "a copy of" if hashes[n, 0] == hashes[firsts[n], 0] else "in the group of"
            found.unscored.append(f"{name_of(n)}: it is {tie} {name_of(firsts[n])}")
        is_seen = was_trained[span] & ~is_later & (name != TRAIN)
        found.trained_on += int(is_seen.sum())
        if (kept := ~is_later & ~is_seen).any():
            found.members[name] = pools[name], kept
    if TRAIN in pools and VALIDATION not in found.members:
        span, pool = spans[TRAIN], pools[TRAIN]
        # A unit that a given split has too is never held out, so a checkpoint's record names it.
        is_free = ~was_trained[span] & ~np.isin(units[span], units[span.stop :])
        draws = _draws(keys[span], units[span])
        kinds = _kinds(pool)
        share = min(_HELD_SHARE, _MOST_HELD / len(draws)) if share is None else share
        if share and (held := _held(units[span], draws, kinds, is_free, share)).any():
            found.members |= {TRAIN: (pool, ~held), VALIDATION: (pool, held)}
            found.is_held_out = True
    return found


def _kinds(pool: Pool) -> Array:
    """Each sample's class, or its rarest tag. Both sides should get some of each kind."""
    if pool.part.has_masks or pool.part.task == REGRESSION:
        return np.zeros(len(pool.rows), np.int64)
    if (labels := np.asarray(pool.targets.labels)).ndim == 1:
        return labels
    by_rarity = labels[:, np.argsort(labels.sum(0), kind="stable")]
    return np.where(labels.any(1), by_rarity.argmax(1), -1)


def _units(pictures: Array, groups: Sequence[str]) -> Array:
    """A number for each sample's unit, from 0."""
    units = np.unique(pictures, return_inverse=True)[1]
    if not any(groups):
        return units
    leaders, first = list(range(len(units))), dict[str, int]()

    def leader(n: int) -> int:
        while leaders[n] != n:
            leaders[n] = leaders[leaders[n]]
            n = leaders[n]
        return n

    for unit, group in zip(units.tolist(), groups, strict=True):
        if group:
            leaders[leader(unit)] = leader(first.setdefault(group, unit))
    return np.unique(list(map(leader, units.tolist())), return_inverse=True)[1]


def _copies(pictures: Array) -> list[list[int]]:
    _, inverse, counts = np.unique(pictures, return_inverse=True, return_counts=True)
    found = defaultdict(list)
    for n in np.flatnonzero(counts[inverse] > 1).tolist():
        found[inverse[n]].append(n)
    return list(found.values())


def _draws(keys: Array, units: Array) -> Array:
    """A unit draws its members' largest key, so a new member can only move it toward training."""
    largest = np.zeros(units.max() + 1)
    np.maximum.at(largest, units, keys / 2.0**64)
    drawn: Array = largest[units]
    return drawn


def _held(units: Array, draws: Array, kinds: Array, is_free: Array, share: float) -> Array:
    is_held = np.zeros(units.max() + 1, bool)
    is_held[units[is_free & (draws < share)]] = True
    by_kind = np.lexsort((draws, kinds))
    classes = np.split(by_kind, np.flatnonzero(np.diff(kinds[by_kind])) + 1)
    for members in classes:
        free, count = members[is_free[members]], len(np.unique(units[members]))
        if count >= _ENOUGH_TO_HOLD and len(free) and not is_held[units[members]].any():
            is_held[units[free[0]]] = True
    for members in classes:
        if is_held[units[members]].all():
            is_held[units[members[-1]]] = False
    held: Array = is_held[units]
    return held
