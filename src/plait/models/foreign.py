"""Recognising networks, and their parameters, by the names that torchvision and timm give them."""

import re
from collections.abc import Mapping

from plait.core.arrays import Array

# Only these count: another timm architecture may have the same parameters and compute otherwise.
TIMM_NAMES = {
    "resnet18": "resnet18",
    "resnet34": "resnet34",
    "resnet50": "resnet50",
    "vgg16": "vgg16",
    "mobilenetv2_100": "mobilenet_v2",
    "convnext_tiny": "convnext_tiny",
    "vit_small_patch16_224": "vit_small",
    "vit_small_patch16_384": "vit_small",
    "deit_small_patch16_224": "vit_small",
}
# The first of these names that a state dict has tells which network it is for.
_MARKS = {
    "layer1.0.conv3.weight": "resnet50",
    "layer3.5.conv1.weight": "resnet34",
    "layer4.1.conv1.weight": "resnet18",
    "features.18.0.weight": "mobilenet_v2",
    "features.28.weight": "vgg16",
    "stages.0.blocks.0.conv_dw.weight": "convnext_tiny",
    "blocks.0.attn.qkv.weight": "vit_small",
}
_VGG = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}
_MOBILENET = {
    "conv_stem": "features.0.0",
    "bn1": "features.0.1",
    "conv_head": "features.18.0",
    "bn2": "features.18.1",
    "classifier": "classifier.1",
}
_STAGE_STARTS = (1, 2, 4, 7, 11, 14, 17)
_FIRST_BLOCK = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
_BLOCK = {
    "conv_pw": "0.0",
    "bn1": "0.1",
    "conv_dw": "1.0",
    "bn2": "1.1",
    "conv_pwl": "2",
    "bn3": "3",
}


def with_our_names(state: Mapping[str, Array]) -> dict[str, Array]:
    """Renames timm's parameters to torchvision's, and drops prefixes such as "module."."""
    plain = {re.sub(r"^((module|model|_orig_mod)\.)+", "", name): x for name, x in state.items()}
    renamed, is_mobilenet = {}, "conv_stem.weight" in plain
    layers = _VGG if "features.0.weight" in plain else {}  # ConvNeXt has a "head.fc" too.
    for name, array in plain.items():
        layer, dot, leaf = name.rpartition(".")
        ours = _mobilenet_layer(layer) if is_mobilenet else layers.get(layer, layer)
        # timm's VGG has convolutions where torchvision's has fully connected layers.
        is_flattened = layer.startswith("pre_logits") and array.ndim == 4
        renamed[ours + dot + leaf] = array.reshape(len(array), -1) if is_flattened else array
    return renamed


def _mobilenet_layer(layer: str) -> str:
    if not (match := re.fullmatch(r"blocks\.([0-6])\.(\d)\.(\w+)", layer)):
        return _MOBILENET.get(layer, layer)
    number = _STAGE_STARTS[int(match[1])] + int(match[2])
    names = _BLOCK if number > 1 else _FIRST_BLOCK
    return f"features.{number}.conv.{names.get(match[3], match[3])}"


def recognized(state: Mapping[str, Array]) -> str | None:
    return next((model for name, model in _MARKS.items() if name in state), None)
