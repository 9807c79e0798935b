"""The image classifiers of timm and transformers. Only the installed libraries' own code runs."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from plait.core import seeding
from plait.core.arrays import Array
from plait.core.errors import DataError, Error
from plait.core.extras import require
from plait.core.notices import listed
from plait.nn import Module
from plait.pytorch.converting import as_tensors, converted

Size = tuple[int, int]
# These would have a library read other files, or fetch code.
_NOT_FOR_TIMM = "pretrained", "checkpoint_path", "cache_dir"
_NOT_FOR_TRANSFORMERS = "_", "attn_impl", "experts_impl", "auto_map", "quantiz", "transformers_"


@contextlib.contextmanager
def _making(source: object) -> Iterator[None]:
    """New weights follow Plait's seed, and PyTorch's generator stays as it was."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seeding.generator().integers(2**63)))
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each model refuses its arguments and weights in its own way.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise DataError(f"{source}: {cause}") from error


def timm_config(name: str) -> dict[str, Any] | None:
    """What timm knows of the model's usual weights and images. None if it has no such model."""
    timm = require("timm", "timm")
    if not timm.is_model(name) or ":" in name:
        return None
    with _making(name):
        known = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return {**known.to_dict(remove_null=True), "architecture": name.partition(".")[0]}


def timm_model(
    source: object,
    architecture: str,
    arguments: Mapping[str, Any],
    size: Size,
    weights: Mapping[str, Array] | None = None,
    classes: int | None = None,
) -> Module:
    """`arguments` describe the weights. With `classes`, the last layer is new."""
    timm, usual = require("timm", "timm"), timm_config(architecture)
    if usual is None:
        raise DataError(f"{source}: timm {timm.__version__} has no model {architecture!r}")
    given = {name: x for name, x in arguments.items() if not name.startswith(_NOT_FOR_TIMM)}
    given |= {"img_size": size} if usual["fixed_input_size"] or "img_size" in given else {}
    example = torch.zeros(2, given.get("in_chans", usual["input_size"][0]), *size)
    with _making(source):
        renewed = {"num_classes": classes} if classes else {}
        model = timm.create_model(architecture, **given | renewed)
        if weights is not None:
            # timm's own loading renames old weights, and resizes tables of positions.
            origin = {"state_dict": as_tensors(weights), "num_classes": given["num_classes"]}
            origin |= {"custom_load": False, "first_conv": (), "label_offset": 0}
            given |= {"pretrained": True, "pretrained_cfg_overlay": origin}
            state = timm.create_model(architecture, **given).state_dict()
            heads = tuple(f"{name}." for name in np.atleast_1d(usual.get("classifier", [])))
            kept = {
                name: x for name, x in state.items() if not (classes and name.startswith(heads))
            }
            model.load_state_dict(kept, strict=False)
        return converted(model, example)


def transformers_model(
    source: object,
    config: Mapping[str, Any],
    weights: Mapping[str, Array],
    shape: tuple[int, int, int],
    classes: int | None,
    *,
    flips_channels: bool,
) -> Module:
    """With `classes`, the last layer is new."""
    library, given = require("transformers", "transformers"), _harmless(config)
    with _making(source), _quietly(library):
        kind, settings = _classifier(source, library, given)
        if classes:
            heads = _heads(kind, settings)
            weights = {name: x for name, x in weights.items() if name not in heads}
            settings.num_labels = classes
        model, found = kind.from_pretrained(
            None,
            config=settings,
            state_dict=as_tensors(weights),
            dtype=torch.float32,
            output_loading_info=True,
        )
        missing = sorted(found["missing_keys"])
        if lost := [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]:
            raise DataError(f"{source}: its weights lack {listed(lost)}")
        if missing and not classes:
            raise DataError(f"{source}: it has no last layer, so it needs a list of classes")
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        extra = {"interpolate_pos_encoding": True} if takes_any_size else {}

        def prepare(_: Any, inputs: Any, options: Any) -> Any:
            return (inputs[0].flip(1),) if flips_channels else inputs, options | extra

        model.register_forward_pre_hook(prepare, with_kwargs=True)
        return converted(model, torch.zeros(2, *shape))


def _heads(kind: Any, settings: Any) -> set[str]:
    """The entries of the state dict whose shapes follow the number of classes."""
    shapes, settings = [], copy.deepcopy(settings)
    for count in 2, 3:
        settings.num_labels = count
        with torch.device("meta"):
            shapes.append({(name, x.shape) for name, x in kind(settings).state_dict().items()})
    return {name for name, _ in shapes[0] - shapes[1]}


def _harmless(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = ((n, x) for n, x in config.items() if not n.startswith(_NOT_FOR_TRANSFORMERS))
    return {name: _harmless(x) if name.endswith("_config") and x else x for name, x in kept}


def _classifier(source: object, library: Any, config: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model's class, and its configuration."""
    name, known = config["model_type"], library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if name not in library.CONFIG_MAPPING or library.CONFIG_MAPPING[name] not in known:
        raise DataError(
            f"{source}: transformers {library.__version__} has no image classifier of the type "
            f"{name!r}, and Plait runs no code from a repository"
        )
    settings = library.AutoConfig.for_model(**config)
    kinds = own if isinstance(own := known[type(settings)], tuple) else (own,)
    named = (kind for kind in kinds if kind.__name__ in (settings.architectures or ()))
    return next(named, kinds[0]), settings


@contextlib.contextmanager
def _quietly(library: Any) -> Iterator[None]:
    """It would list the new last layer as missing, and draw progress bars."""
    log = library.utils.logging
    with contextlib.ExitStack() as stack:
        stack.callback(log.set_verbosity, log.get_verbosity())
        stack.callback(log.enable_progress_bar if log.is_progress_bar_enabled() else bool)
        log.set_verbosity_error()
        log.disable_progress_bar()
        yield


def image_processor(source: object, folder: Path) -> tuple[dict[str, Any], Array]:
    """Its settings, and what it makes of a black, a red, a green and a blue image."""
    library = require("transformers", "transformers")
    with _making(f"{source}: its image processor's settings cannot be used"), _quietly(library):
        processor = library.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        colours = [Image.new("RGB", (64, 64), own) for own in ("black", "red", "lime", "blue")]
        return processor.to_dict(), processor(colours, return_tensors="pt")["pixel_values"].numpy()
