"""Writing a run's model in Hugging Face's format, with what prepares its input."""

import json
from pathlib import Path
from typing import Any

from zoo._errors import UsageError
from zoo._pretrained.save import save_pretrained
from zoo._runs.trained import Trained
from zoo._storage import local_path, write_whole
from zoo.data import ImageFormat, Tokenizer
from zoo.models import ViT
from zoo.models._vit import at_size


def export_run(trained: Trained, directory: Path) -> None:
    directory, run = local_path(directory), trained.run
    if run is None:
        raise UsageError(f"{trained.source} is not a run directory: it has no run.json.")
    if directory.exists() and any(directory.iterdir()):
        raise UsageError(f"{directory} is not empty, and nothing is overwritten.")
    model, has_images = trained.model, run.record()["images"] is not None
    if isinstance(model, ViT) and has_images:
        model = at_size(model, trained.images.height)
    save_pretrained(model, directory)
    if (run.path / "tokenizer.json").exists():
        write_whole(directory / "tokenizer.json", trained.tokenizer.definition)
        settings = _tokenizer_settings(trained.tokenizer, model.config)
        write_whole(directory / "tokenizer_config.json", json.dumps(settings, indent=2))
    if has_images:
        settings = _image_settings(trained.images)
        write_whole(directory / "preprocessor_config.json", json.dumps(settings, indent=2))


def _tokenizer_settings(tokenizer: Tokenizer, config: Any) -> dict[str, Any]:
    """Some checkpoints leave their special tokens to a class; the model's config has them too."""
    added = json.loads(tokenizer.definition).get("added_tokens") or []
    ids = {f"{kind}_token": getattr(config, f"{kind}_id", None) for kind in ("bos", "eos")}
    named = {name: token["content"] for token in added for name in ids if ids[name] == token["id"]}
    return {"tokenizer_class": "PreTrainedTokenizerFast", **named, **tokenizer.settings}


def _image_settings(images: ImageFormat) -> dict[str, Any]:
    mean, std = ((values * 3)[: images.channels] for values in (images.mean, images.std))
    settings = {"image_processor_type": "ViTImageProcessor", "image_mean": mean}
    return settings | {"image_std": std, "size": {"height": images.height, "width": images.width}}
