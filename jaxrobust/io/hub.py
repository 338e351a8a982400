"""Image classifiers from the Hugging Face hub. Only safetensors and JSON are fetched or read."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch  # noqa: F401  # Without it transformers imports, and fails only when it is used.
import transformers
from PIL import Image

from jaxrobust.errors import InputError, listed, refusing
from jaxrobust.models import (
    Framing,
    Model,
    Output,
    as_model,
    ready,
    with_channels_last,
    with_normalization,
)
from jaxrobust.models.preprocessing import preceded

_SETTINGS = "config.json", "preprocessor_config.json"
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# These make transformers load other files, or code.
_REDIRECTIONS = "transformers_weights", "quantization_config"
_CHANGE_COLOURS = "do_rescale", "do_normalize", "do_flip_channel_order", "include_top"
_WHITE = 255


def load_from_hub(name: str, output: Output) -> Model:
    """`name` is a repository, with or without @revision, or a folder that was saved from one."""
    with _quietly():
        folder = _fetched(name)
        _check_files(name, folder)
        module, processor = _loaded(name, folder)
    plain: Any = {setting: False for setting in _CHANGE_COLOURS if hasattr(processor, setting)}
    frame = partial(_framed, partial(_processed, processor, **plain))
    model = with_channels_last(as_model(module, output=output))
    model, size = _with_colours(name, model, processor, frame)
    names = tuple(module.config.id2label[label] for label in range(module.config.num_labels))
    has_names = len(names) > 1 and names != tuple(f"LABEL_{label}" for label in range(len(names)))
    about = {"class_names": names if has_names else None, "framing": Framing(size, frame)}
    model = ready(model, np.random.default_rng(0).random((2, *size, 3), np.float32))
    return replace(model, card=replace(model.card, name=name, **about))  # type: ignore[arg-type]


def _fetched(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    repository, _, revision = name.partition("@")
    wanted = [*_SETTINGS, _WHOLE, _INDEX, "model-*.safetensors"]
    # Its errors share no narrower base.
    with refusing(f"cannot fetch {name} from the Hugging Face hub:", Exception):
        found = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=wanted
        )
    return Path(found)


def _check_files(name: str, folder: Path) -> None:
    def read(file: str) -> dict[str, Any]:
        with refusing(f"{name} has no readable {file}:", OSError, ValueError, TypeError):
            return dict(json.loads((folder / file).read_bytes()))

    config = read(_SETTINGS[0])
    if "pretrained_cfg" in config:
        raise InputError(f"{name} is timm's: make the module with timm.create_model, and pass that")
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(f"{name} needs code from its repository, which is never run")
    if found := [setting for setting in _REDIRECTIONS if config.get(setting)]:
        raise InputError(f"{name} sets {found[0]}, and only plain safetensors weights are read")
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{name} is an adapter: merge it into its model, and save that")
    files = list(read(_INDEX).get("weight_map", {}).values()) if (folder / _INDEX).exists() else []
    if not (files or (folder / _WHOLE).exists()) or not all(
        f.endswith(".safetensors") for f in files
    ):
        raise InputError(f"{name} has no safetensors weights, and pickles are never opened")
    if not (folder / _SETTINGS[1]).exists():
        raise InputError(f"{name} has no {_SETTINGS[1]}, so how to prepare its images is unknown")


def _loaded(name: str, folder: Path) -> tuple[Any, Any]:
    safely = {"trust_remote_code": False, "local_files_only": True}
    with refusing(f"{name} cannot be loaded as an image classifier:", Exception):
        # A configuration may name an attention kernel, which would be code from the hub.
        module, found = transformers.AutoModelForImageClassification.from_pretrained(
            folder,
            use_safetensors=True,
            attn_implementation="eager",
            dtype="float32",
            output_loading_info=True,
            **safely,
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **safely)
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"{name} is no trained classifier: it has no weights for {listed(missing)}"
        )
    return module, processor


def _processed(processor: Any, pixels: np.ndarray, **settings: Any) -> np.ndarray:
    values = processor(Image.fromarray(pixels), return_tensors="np", **settings)["pixel_values"]
    return np.moveaxis(np.asarray(values[0], np.float32), 0, -1)


def _framed(process: Any, image: np.ndarray) -> np.ndarray:
    pixels = np.rint(np.broadcast_to(image, (*image.shape[:2], 3)) * _WHITE).astype(np.uint8)
    return (process(pixels) / np.float32(_WHITE)).clip(0, 1)


def _with_colours(name: str, model: Model, processor: Any, frame: Any) -> tuple[Model, Any]:
    """The model for pixels in [0, 1], and their size. Processors differ, so theirs is measured."""
    noise = np.random.default_rng(0).integers(0, _WHITE + 1, (48, 64, 3), np.uint8)
    framed, expected = frame(noise / _WHITE), _processed(processor, noise)
    black, white = (
        _processed(processor, np.full_like(noise, level))[0, 0] for level in (0, _WHITE)
    )
    is_flipped = getattr(processor, "do_flip_channel_order", False)
    found = black + (white - black) * (framed[..., ::-1] if is_flipped else framed)
    if frame(noise.swapaxes(0, 1) / _WHITE).shape != framed.shape:
        raise InputError(f"{name} takes images of no one size, which is not supported")
    if not np.allclose(found, expected, 0, 1e-4 * np.abs(white - black).max()):
        raise InputError(f"{name} does more to its images than scale, crop and normalise them")
    model = with_normalization(model, black / (black - white), 1 / (white - black))
    return preceded(model, _flipped, ()) if is_flipped else model, framed.shape[:2]


def _flipped(_: Any, __: tuple[()], x: Any) -> Any:
    return x[..., ::-1]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What transformers would only warn of is an error here."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
