"""transformers' image processors, as the fields of an `ImageFormat` and back."""

import json
import re
from collections.abc import Mapping
from typing import Any

from zoo._base import Repository, UsageError

PROCESSOR = "preprocessor_config.json"
_COMBINED = "processor_config.json"  # in which transformers 5 keeps all of a processor's parts

_COMMON = {"size": 224, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {
    "do_center_crop": True,
    "crop_size": 224,
    "square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# Each class's defaults. Unless `square` is False, a size of one number is that of both sides.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {"size": 384, "crop_pct": 0.875, "square": False},
    "Bit": _CLIP,
    "CLIP": _CLIP,
}
_BY_MODEL_TYPE = {"vit": "ViT", "deit": "DeiT", "dinov2": "Bit", "clip": "CLIP"}
_BY_MODEL_TYPE |= {"resnet": "ConvNext", "convnext": "ConvNext"}


def stored_processor(files: Repository, *parts: str) -> tuple[dict[str, Any], Repository]:
    """The settings of the first of `parts`, and the checkpoint that has them."""
    files = files.or_base(PROCESSOR, _COMBINED)
    combined = files.json(_COMBINED) if files.find(_COMBINED) else {}
    nested = (combined[part] for part in parts if isinstance(combined.get(part), dict))
    return next(nested, None) or files.json(PROCESSOR), files


def read_processor(
    stored: Mapping[str, Any], model_type: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields; and the settings, with their class named."""
    named = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    if named is None:
        if (kind := _BY_MODEL_TYPE.get(model_type or "")) is None:
            raise UsageError(
                f"{PROCESSOR} names no image_processor_type, and zoo knows none for the model type "
                f"{model_type}. Add one, such as ViTImageProcessor, or describe its steps with a "
                "zoo.data.ImageFormat."
            )
        stored = {**stored, "image_processor_type": f"{kind}ImageProcessor"}
    elif (kind := re.sub(r"(ImageProcessor|FeatureExtractor)\w*", "", named)) not in _DEFAULTS:
        raise UsageError(
            f"{PROCESSOR} names {named}, which zoo does not implement. Describe its steps with a "
            "zoo.data.ImageFormat."
        )
    given = {key: value for key, value in stored.items() if value is not None}
    settings: dict[str, Any] = _COMMON | _DEFAULTS[kind] | given
    if unknown := [key for key in ("do_pad", "do_flip_channel_order") if settings.get(key)]:
        raise UsageError(f"{PROCESSOR} has {unknown[0]}=True, which zoo does not implement.")
    if not settings.get("do_resize", True):
        raise UsageError(
            f"{PROCESSOR} has do_resize=False, but a batch needs one size. If your pictures have "
            "that processor's size, delete the setting."
        )
    mean, std = (tuple(_listed(settings[key])) for key in ("image_mean", "image_std"))
    fields = _geometry(settings, kind) | {"channels": len(mean), "resample": settings["resample"]}
    if settings.get("do_normalize", True):
        fields |= {"mean": mean, "std": std}
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    return fields | {"max_value": round(1 / factor, 6)}, dict(stored)


def _listed(values: Any) -> list[float]:
    return values if isinstance(values, list) else [values] * 3


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _geometry(settings: Mapping[str, Any], kind: str) -> dict[str, Any]:
    size, short = settings["size"], None
    if isinstance(size, dict) and "height" not in size:
        if size.keys() != {"shortest_edge"}:
            raise UsageError(f"{PROCESSOR} has size={size}, which zoo does not implement.")
        short = size["shortest_edge"]
    elif isinstance(size, int) and not settings.get("square", True):
        short = size
    scaled = _sides(size if short is None else short)
    kept = _sides(settings["crop_size"]) if settings.get("do_center_crop") else scaled
    resize = "squash" if short is None else "crop"
    if kind == "ConvNext" and short is not None:
        if short < 384:
            scaled = _sides(int(short / settings["crop_pct"]))
        else:
            resize = "squash"
    crop_pct = max(kept) / max(scaled)
    if crop_pct > 1 or (resize == "squash" and round(min(kept) / crop_pct) != min(scaled)):
        raise UsageError(
            f"{PROCESSOR} scales to {scaled} and crops {kept}, which zoo does not implement."
        )
    return {"height": kept[0], "width": kept[1], "resize": resize, "crop_pct": crop_pct}


def write_processor(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's own settings if they still say the same, and else new ones."""
    if fields["settings"] is not None:
        read, stored = read_processor(json.loads(fields["settings"]), None)
        if all(fields[name] == value for name, value in read.items()):
            return stored
    height, width, crop_pct = fields["height"], fields["width"], fields["crop_pct"]
    if fields["resize"] == "squash":
        size = {"height": round(height / crop_pct), "width": round(width / crop_pct)}
    else:
        size = {"shortest_edge": round(max(height, width) / crop_pct)}
    if fields["resize"] == "fit" and height != width:
        raise UsageError(
            'transformers has no resize="fit" for an oblong size, and would crop more. '
            'Train with "squash" or a square, or write the model alone with zoo.save_pretrained.'
        )
    mean, std = (list(fields[name] * 3)[: fields["channels"]] for name in ("mean", "std"))
    return {
        "image_processor_type": "BitImageProcessor",  # the plainest that can crop
        "size": size,
        "resample": fields["resample"],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "rescale_factor": 1 / fields["max_value"],
        "image_mean": mean,
        "image_std": std,
        "do_convert_rgb": fields["channels"] == 3,
    }
