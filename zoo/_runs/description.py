"""Describing the zoo's own models in JSON, so that a run can be used without its recipe."""

import dataclasses
from typing import Any

import equinox as eqx
import jax

from zoo import lora, models, nn
from zoo._sharding.annotations import path_name
from zoo.models._family import ACTIVATIONS


def describe_model(model: Any) -> dict[str, Any] | None:
    """None for a model that `model_from` would not rebuild exactly."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, lora.Adapted))
    adapters = {
        path_name(keys): {"rank": node.a.shape[-2], "alpha": node.scale * node.a.shape[-2]}
        for keys, node in nodes
        if isinstance(node, lora.Adapted)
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
    elif type(model).__name__ in models.__all__ and hasattr(model, "config"):
        settings = dataclasses.asdict(model.config)
    else:
        return None
    description = {"family": type(model).__name__, "config": settings, "adapters": adapters}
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
            model = getattr(models, family)(getattr(models, f"{family}Config")(**settings), key=key)
        for path, options in description["adapters"].items():
            model = lora.apply(model, path, **options, key=key)
        return model

    return eqx.nn.inference_mode(eqx.filter_eval_shape(make, jax.random.key(0)))
