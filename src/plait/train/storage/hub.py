"""Fetching a model's files from the Hugging Face Hub, or from its cache."""

from pathlib import Path
from typing import Any

from plait.core.errors import DataError
from plait.core.extras import require
from plait.core.notices import notify
from plait.train.storage.timm_config import CONFIG, read_config
from plait.train.storage.transformers_config import PROCESSOR

WEIGHTS = "model.safetensors"


def download(repository: str) -> Path:
    """The weights' file. The files that describe them are beside it."""
    hub = require("huggingface_hub", "hub")
    try:
        weights = Path(hub.hf_hub_download(repository, WEIGHTS))
        _download_beside(hub, repository, weights, CONFIG)
    except Exception as error:  # The client passes on those of its HTTP library.
        raise _failure(repository, f"there is no such file, and its {WEIGHTS}", error) from error
    if "model_type" in read_config(weights.with_name(CONFIG), quietly=True):
        try:
            _download_beside(hub, repository, weights, PROCESSOR)
        except Exception as error:
            raise _failure(repository, f"its {PROCESSOR}", error) from error
    return weights


def _failure(repository: str, what: str, error: Exception) -> DataError:
    cause = " ".join(str(error).split())[:200]
    return DataError(f"{repository}: {what} cannot be fetched from Hugging Face: {cause}")


def _download_beside(hub: Any, repository: str, weights: Path, name: str) -> None:
    """The cache has the file, or a note that the repository lacks it, or knows nothing yet."""
    revision = weights.parent.name
    if hub.try_to_load_from_cache(repository, name, revision=revision) is not None:
        return
    try:
        hub.hf_hub_download(repository, name, revision=revision)
    except hub.errors.EntryNotFoundError as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError) and name == CONFIG:
            notify(
                f"{repository}: its {CONFIG} is not in the cache, and Hugging Face cannot be asked "
                "whether it has one. The usual network and preprocessing are assumed; "
                "load it once online to be sure"
            )
