"""timm's config.json. Each field that affects a result is followed or refused."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from plait.core.errors import DataError, InvalidArgument
from plait.core.files import read_bytes
from plait.core.notices import listed, notify
from plait.data import Preprocessing
from plait.data.preprocessing import INTERPOLATIONS
from plait.models.foreign import TIMM_NAMES

CONFIG = "config.json"
# What torchvision's classifiers expect.
_IMAGENET: dict[str, Any] = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "interpolation": "bilinear",
}
_TIMM: dict[str, Any] = {**_IMAGENET, "interpolation": "bicubic"}
_AVERAGES = ["avg", "fast", "fastavg", "fast_avg"]
_FIELDS: dict[str, list[Any]] = {
    "global_pool": _AVERAGES,
    "crop_mode": ["center", "squash"],
    "interpolation": list(INTERPOLATIONS),
    "label_offset": [0],
}
# These arguments bear only on how timm trains or runs a network.
_HARMLESS = frozenset(
    "drop_rate drop_path_rate drop_block_rate zero_init_last bn_momentum pretrained scriptable "  # noqa: SIM905
    "exportable no_jit".split()
)
# For each network, the values of timm's arguments that give the one that Plait has.
_ANY: dict[str, list[Any]] = {
    "global_pool": _AVERAGES,
    "output_stride": [32],
    "features_only": [False],
}
_BATCH_NORM = ["batchnorm", "batchnorm2d"]
_RESNET: dict[str, list[Any]] = _ANY | {
    "act_layer": ["relu"],
    "norm_layer": _BATCH_NORM,
    "cardinality": [1],
    "base_width": [64],
    "stem_width": [64],
    "stem_type": [""],
    "replace_stem_pool": [False],
    "block_reduce_first": [1],
    "down_kernel_size": [1],
    "avg_down": [False],
    "channels": [[64, 128, 256, 512]],
    "block_args": [{}],
}
_ARGUMENTS: dict[str, dict[str, list[Any]]] = {
    "resnet18": _RESNET | {"layers": [[2, 2, 2, 2]]},
    "resnet34": _RESNET | {"layers": [[3, 4, 6, 3]]},
    "resnet50": _RESNET | {"layers": [[3, 4, 6, 3]]},
    "vgg16": _ANY | {"act_layer": ["relu"], "mlp_ratio": [1]},
    "mobilenetv2_100": _ANY
    | {
        "act_layer": ["relu6"],
        "norm_layer": _BATCH_NORM,
        "bn_eps": [1e-5],
        "pad_type": [""],
        "stem_kernel_size": [3],
        "depth_multiplier": [1],
        "fix_stem_head": [False],
    },
}
# From this side on, timm's VGG averages after its hidden layers, and Plait's before them.
_VGG_LIMIT = 256


def read_config(path: Path) -> dict[str, Any]:
    """Its fields, flattened and without the null ones. Empty unless it is timm's."""
    if not os.path.lexists(path):
        return {}
    try:
        config = json.loads(read_bytes(path))
        if isinstance(config, dict) and "architecture" in config:
            inner = config.get("pretrained_cfg") or {}
            # Older files have no inner part. Where there is one, it alone tells about the images.
            outdated = (*_IMAGENET, "crop_mode") if inner else ()
            fields = _given({n: x for n, x in config.items() if n not in outdated}) | _given(inner)
            fields["architecture"] = str(config["architecture"]).partition(".")[0]
            fields["model_args"] = _given(config.get("model_args") or {})
            return fields
    except (AttributeError, ValueError, RecursionError) as error:
        raise DataError(f"{path}: it is damaged ({error})") from error
    notify(f"{path} is not timm's, so it is not followed")
    return {}


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def check_architecture(source: object, config: Mapping[str, Any], found: str | None) -> None:
    """`found` is the network that the weights' names tell."""
    if config and (architecture := config["architecture"]) not in TIMM_NAMES:
        raise DataError(f"{source}: it is timm's {architecture}; Plait has {listed(TIMM_NAMES)}")
    if config and found not in (None, TIMM_NAMES[architecture]):
        raise DataError(
            f"{source}: its {CONFIG} is for {architecture}, and its weights for {found}"
        )


def preprocessing_of(
    source: object, config: Mapping[str, Any], channels: int, classes: int, may_change: str
) -> Preprocessing:
    """It refuses a configuration that Plait cannot follow. The two counts are the weights'."""
    about = (_TIMM if config else _IMAGENET) | dict(config)
    try:
        if problems := list(_problems(config, channels, classes) if config else ()):
            raise DataError(f"{source}: Plait cannot follow its {CONFIG}: {'; '.join(problems)}")
        return Preprocessing(
            _per_channel(about["mean"], channels) if config else about["mean"],
            _per_channel(about["std"], channels) if config else about["std"],
            size=about["input_size"][1:],
            crop=None if about.get("crop_mode") == "squash" else about["crop_pct"],
            interpolation=about["interpolation"],
            white=1,
            may_change=may_change,
        )
    except (ArithmeticError, InvalidArgument, LookupError, TypeError, ValueError) as error:
        raise DataError(f"{source}: its {CONFIG} is damaged ({error})") from error


def _problems(config: Mapping[str, Any], channels: int, classes: int) -> Iterator[str]:
    def unless(name: str, value: Any, allowed: list[Any]) -> list[str]:
        rule = f"must be {' or '.join(map(json.dumps, allowed)) or 'left out'}"
        return [] if value in allowed else [f"{name} is {json.dumps(value)}, and {rule}"]

    ends = {"in_chans": [channels], "num_classes": [classes]}
    arguments = _ARGUMENTS[config["architecture"]] | ends
    for name, value in config["model_args"].items():
        if name not in _HARMLESS:
            yield from unless(f"model_args.{name}", value, arguments.get(name, []))
    for name in (name for name in _FIELDS if name in config):
        yield from unless(name, config[name], _FIELDS[name])
    share = config.get("crop_pct", _TIMM["crop_pct"])
    if config.get("crop_mode") == "squash":
        yield from unless('with crop_mode "squash", crop_pct', share, [1])
    elif share > 1:
        yield f"crop_pct is {share}, and must be at most 1"
    if config["architecture"] == "vgg16" and max(config.get("input_size", [0])) >= _VGG_LIMIT:
        yield f"input_size is {config['input_size']}, and its sides must be below {_VGG_LIMIT}"


def _per_channel(figures: Any, channels: int) -> Any:
    """Where they are not one for each channel, timm gives every channel their mean."""
    figures = figures if isinstance(figures, list | tuple) else [figures]
    return figures if len(figures) == channels else [statistics.fmean(figures)] * channels


def classes_of(config: Mapping[str, Any], count: int) -> tuple[str, ...] | None:
    """None unless each of the `count` outputs has a name."""
    names = config.get("label_names", config.get("labels"))
    if isinstance(names, dict):
        names = [names.get(str(n)) for n in range(count)]
    is_whole = isinstance(names, list) and len(names) == count and None not in names
    return tuple(map(str, names or ())) if is_whole and count else None
