"""Describing the zoo's own models in JSON, so that a run can be used without its recipe."""

import dataclasses
import operator
from typing import Any

import equinox as eqx
import jax

from zoo import lora, models, nn
from zoo._sharding.annotations import parts_of
from zoo.models._config import ACTIVATIONS
from zoo.nn._linear import NewLinear, mark_as_new

# By the names that run.json has for them.
_WITH_CONFIG: dict[str, tuple[type, type]] = {
    "BERT": (models.BERT, models.BERTConfig),
    "CNN": (models.CNN, models.CNNConfig),
    "GPT2": (models.GPT2, models.GPT2Config),
    "Llama": (models.Llama, models.LlamaConfig),
    "Mixtral": (models.Mixtral, models.MixtralConfig),
    "ResNet": (models.ResNet, models.ResNetConfig),
    "ViT": (models.ViT, models.ViTConfig),
}


def describe_model(model: Any) -> dict[str, Any] | None:
    """None for a model that `model_from` would not rebuild exactly."""
    adapters = {
        path: {"rank": layer.a.shape[-2], "alpha": layer.scale * layer.a.shape[-2]}
        for path, layer in parts_of(model, lora.Adapted).items()
    }
    if type(model) is models.MLP and not adapters:
        first = model.layers[0]
        settings = {
            "sizes": [first.in_features, *(layer.out_features for layer in model.layers)],
            "activation": next(
                (k for k, f in ACTIVATIONS.items() if f is model.activation), "relu"
            ),
            "dropout": model.dropout.p,
            "use_bias": first.bias is not None,
            "split_bias": first.split_bias,
        }
    elif (type(model), type(getattr(model, "config", None))) in _WITH_CONFIG.values():
        settings = dataclasses.asdict(model.config)
    else:
        return None
    description: dict[str, Any] = {
        "family": type(model).__name__,
        "config": settings,
        "adapters": adapters,
    }
    description["new"] = [path.removesuffix(".base") for path in parts_of(model, NewLinear)]
    shapes = eqx.nn.inference_mode(eqx.filter_eval_shape(lambda: model))
    return description if eqx.tree_equal(model_from(description), shapes) else None


def model_from(description: dict[str, Any]) -> Any:
    """The model as shapes, in inference mode."""

    def make(key: Any) -> Any:
        family, settings = description["family"], dict(description["config"])
        if family == "MLP":
            settings["activation"] = ACTIVATIONS[settings["activation"]]
            model = models.MLP(**settings, key=key)
        else:
            if "rotary" in settings:
                settings["rotary"] = nn.Rotary(**settings["rotary"])
            model_class, config_class = _WITH_CONFIG[family]
            model = model_class(config_class(**settings), key=key)
        for name in description.get("new", []):
            model = eqx.tree_at(operator.attrgetter(name), model, replace_fn=mark_as_new)
        for path, options in description["adapters"].items():
            model = lora.apply(model, path, **options, key=key)
        return model

    return eqx.nn.inference_mode(eqx.filter_eval_shape(make, jax.random.key(0)))
