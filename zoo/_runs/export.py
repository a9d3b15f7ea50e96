"""Writing a run's model in Hugging Face's format, with what prepares its input."""

import json
from pathlib import Path
from typing import Any

from zoo._errors import UsageError
from zoo._pretrained.save import save_pretrained
from zoo._runs.trained import Trained
from zoo._storage import local_path, write_whole
from zoo.data import Tokenizer
from zoo.data._processors import PROCESSOR, write_processor
from zoo.models import ViT
from zoo.models._vision.vit import at_size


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
        settings = _tokenizer_settings(trained.tokenizer, model)
        write_whole(directory / "tokenizer_config.json", json.dumps(settings, indent=2))
    if has_images:
        settings = write_processor(vars(trained.images))
        write_whole(directory / PROCESSOR, json.dumps(settings, indent=2))


def _tokenizer_settings(tokenizer: Tokenizer, model: Any) -> dict[str, Any]:
    """Some checkpoints leave their special tokens to a class; the model's config has them too."""
    added = json.loads(tokenizer.definition).get("added_tokens") or []
    ids = {f"{kind}_token": getattr(model.config, f"{kind}_id", None) for kind in ("bos", "eos")}
    named = {name: token["content"] for token in added for name in ids if ids[name] == token["id"]}
    settings: dict[str, Any] = named | tokenizer.settings
    if "tokenizer_class" not in settings:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if "num_token_types" in vars(model.config):  # which that class gives only if asked
            settings.setdefault(
                "model_input_names", ["input_ids", "token_type_ids", "attention_mask"]
            )
    return settings
