"""timm's config.json. Each field that affects a result is followed or refused."""

from __future__ import annotations

import json
import math
import os
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from plait.core import options
from plait.core.errors import DataError, InvalidArgument
from plait.core.files import read_bytes
from plait.core.notices import notify
from plait.data import Preprocessing
from plait.data.preprocessing import INTERPOLATIONS
from plait.models.foreign import TIMM_NAMES
from plait.models.modern import grid_of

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
# Networks that only timm names so, with what its default weights for them expect.
_TIMMS_OWN: dict[str, dict[str, Any]] = {
    "convnext_tiny": _TIMM,
    "vit_small": _TIMM | {"mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 0.9},
}
_AVERAGES = ["avg", "fast", "fastavg", "fast_avg"]
_FIELDS: dict[str, list[Any]] = {
    "crop_mode": ["center", "squash"],
    "interpolation": list(INTERPOLATIONS),
    "label_offset": [0],
}
# These arguments bear only on how timm trains or runs a network.
_HARMLESS = frozenset(
    "drop_rate drop_path_rate drop_block_rate zero_init_last bn_momentum pretrained scriptable "  # noqa: SIM905
    "exportable no_jit ls_init_value head_init_scale pos_drop_rate patch_drop_rate proj_drop_rate "
    "attn_drop_rate weight_init fix_init".split()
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
    "mobilenet_v2": _ANY
    | {
        "act_layer": ["relu6"],
        "norm_layer": _BATCH_NORM,
        "bn_eps": [1e-5],
        "pad_type": [""],
        "stem_kernel_size": [3],
        "depth_multiplier": [1],
        "fix_stem_head": [False],
    },
    "convnext_tiny": _ANY
    | {
        "depths": [[3, 3, 9, 3]],
        "dims": [[96, 192, 384, 768]],
        "kernel_sizes": [7, [7] * 4],
        "stem_type": ["patch"],
        "patch_size": [4],
        "head_norm_first": [False],
        "conv_mlp": [False],
        "conv_bias": [True],
        "use_grn": [False],
        "act_layer": ["gelu"],
        "norm_eps": [1e-6],
    },
    "vit_small": {
        "global_pool": ["token"],
        "patch_size": [16, [16, 16]],
        "embed_dim": [384],
        "depth": [12],
        "num_heads": [6],
        "mlp_ratio": [4],
        "pos_embed": ["learn"],
        "reg_tokens": [0],
        "act_layer": ["gelu"],
        "qkv_bias": [True],
        "proj_bias": [True],
        "class_token": [True],
        "final_norm": [True],
        "qk_norm": [False],
        "no_embed_class": [False],
        "pre_norm": [False],
        "fc_norm": [False],
        "dynamic_img_size": [False, True],
        "dynamic_img_pad": [False],
        "features_only": [False],
    },
}
# From this side on, timm's VGG averages after its hidden layers, and Plait's before them.
_VGG_LIMIT = 256


def read_config(path: Path, *, quietly: bool = False) -> dict[str, Any]:
    """timm's fields, flattened and without the null ones; or those of transformers; or none."""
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
            return {name: x for name, x in fields.items() if name != "model_type"}
        if isinstance(config, dict) and isinstance(config.get("model_type"), str):
            return config
    except (AttributeError, ValueError, RecursionError) as error:
        raise DataError(f"{path}: it is damaged ({error})") from error
    if not quietly:
        notify(f"{path} is not timm's, so it is not followed")
    return {}


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def check_architecture(source: object, config: Mapping[str, Any], found: str | None) -> None:
    """`found` is the network that the weights' names tell."""
    if config and found not in (None, TIMM_NAMES[architecture := config["architecture"]]):
        raise DataError(
            f"{source}: its {CONFIG} is for {architecture}, and its weights for {found}"
        )


class Weights(NamedTuple):
    """What the weights tell. `patches` is None unless they have a table of positions."""

    name: str
    channels: int
    classes: int
    patches: int | None


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, InvalidArgument, LookupError, TypeError, ValueError) as error:
        raise DataError(f"{source}: its {CONFIG} is damaged ({error})") from error


def preprocessing_of(
    source: object, config: Mapping[str, Any], name: str, channels: int, may_change: str
) -> Preprocessing:
    """It refuses a configuration that Plait cannot follow."""
    about = _TIMMS_OWN.get(name, _TIMM if config else _IMAGENET) | dict(config)
    is_timms = bool(config) or name in _TIMMS_OWN
    with _reading(source):
        if problems := "; ".join(_problems(config)):
            raise DataError(f"{source}: Plait cannot follow its {CONFIG}: {problems}")
        return Preprocessing(
            _per_channel(about["mean"], channels) if is_timms else about["mean"],
            _per_channel(about["std"], channels) if is_timms else about["std"],
            size=_size(about),
            crop=None if about.get("crop_mode") == "squash" else about["crop_pct"],
            interpolation=about["interpolation"],
            white=1,
            may_change=may_change,
        )


def arguments_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """What to make the model with in timm."""
    pooling = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    return pooling | dict(config.get("model_args", {}))


def differences(source: object, config: Mapping[str, Any], weights: Weights) -> str:
    """How timm's network for this configuration differs from Plait's."""
    with _reading(source):
        return "; ".join(_differences(config, weights)) if config else ""


def _size(config: Mapping[str, Any]) -> Any:
    """timm leaves `input_size` as it was when a transformer is made with another `img_size`."""
    usual = config.get("input_size", _TIMM["input_size"])[1:]
    return config.get("model_args", {}).get("img_size", usual)


def _unless(name: str, value: Any, allowed: list[Any]) -> list[str]:
    rule = f"must be {' or '.join(map(json.dumps, allowed)) or 'left out'}"
    return [] if value in allowed else [f"{name} is {json.dumps(value)}, and {rule}"]


def _differences(config: Mapping[str, Any], weights: Weights) -> Iterator[str]:
    ends = {"in_chans": [weights.channels], "num_classes": [weights.classes]}
    arguments = _ARGUMENTS[TIMM_NAMES[config["architecture"]]] | ends
    if weights.patches is not None:
        arguments["img_size"] = [size := _size(config)]
        height, width = options.integers(CONFIG, "the size", size, 2)
        if (patches := math.prod(grid_of((height, width)))) != weights.patches:
            yield (
                f"images of {height}x{width} have {patches} patches, and the weights have "
                f"positions for {weights.patches}"
            )
    for name, value in config.get("model_args", {}).items():
        if name not in _HARMLESS:
            yield from _unless(f"model_args.{name}", value, arguments.get(name, []))
    if "global_pool" in config:
        yield from _unless("global_pool", config["global_pool"], arguments["global_pool"])
    if config["architecture"] == "vgg16" and max(config.get("input_size", [0])) >= _VGG_LIMIT:
        yield f"input_size is {config['input_size']}, and its sides must be below {_VGG_LIMIT}"


def _problems(config: Mapping[str, Any]) -> Iterator[str]:
    for name, allowed in _FIELDS.items():
        yield from _unless(name, config[name], allowed) if name in config else ()
    share = config.get("crop_pct", _TIMM["crop_pct"])
    if config.get("crop_mode") == "squash":
        yield from _unless('with crop_mode "squash", crop_pct', share, [1])
    elif share > 1:
        yield f"crop_pct is {share}, and must be at most 1"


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
