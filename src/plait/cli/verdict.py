"""The lines that say how good a model is."""

from plait.core.notices import listed, printable
from plait.train.tally import Scores


def verdict(scores: Scores, split: str, where: str) -> str:
    """The first line starts with the name of the `split`, and ends with `where`."""
    weakest = scores.weakest
    name, guessing = scores.classes[weakest], scores.by_guessing
    if scores.of_masks:
        left_out = "; no class is taken for a background"
        if scores.background is not None:
            left_out = f"; the background, {scores.classes[scores.background]}, is not in the mean"
        lines = [
            f"{split} mean IoU {scores.figure:.2%} {where}",
            f"weakest class: {name}, with an IoU of {scores.iou[weakest]:.1%}{left_out}",
        ]
    else:
        count = int(scores.support[weakest])
        lines = [
            f"{split} accuracy {scores.accuracy:.2%} {where}",
            f"balanced accuracy {scores.figure:.2%}; weakest class: {name}, with "
            f"{scores.recall[weakest]:.1%} of its {count:,} found",
        ]
    if absent := scores.absent:
        lines.append(f"not scored, since these images have none: {listed(absent)}")
    if guessing is not None:
        warning = f"no better than always guessing one class, which scores {guessing:.2%}"
        if scores.figure <= guessing + 1e-9:
            lines.append(f"this is {warning}")
        elif not scores.of_masks and scores.figure < min(guessing + scores.luck, 1):
            lines.append(f"on so few images, this may be luck, and {warning}")
    return "\n".join(printable(line.strip()) for line in lines)
