"""Describing the zoo's own models in JSON, so that a run can be used without its recipe."""

import dataclasses
import inspect
import operator
import typing
from typing import Any

import equinox as eqx
import jax

from zoo import lora, models
from zoo._errors import interpreting
from zoo._pretrained.counts import check_counts
from zoo._sharding.annotations import parts_of
from zoo.models._config import ACTIVATIONS
from zoo.models._formats.extras import Extras
from zoo.nn._linear import NewLinear, mark_as_new


def _classes(name: str) -> tuple[type, type] | None:
    """Of one of our models and its config, by the name that run.json has for it."""
    model = vars(models).get(name)
    if name not in models.__all__ or not inspect.isclass(model):
        return None
    config = typing.get_type_hints(model.__init__).get("config")
    return (model, config) if dataclasses.is_dataclass(config) else None  # type: ignore[return-value]


def _config_from(cls: type, settings: dict[str, Any]) -> Any:
    """Undoes `dataclasses.asdict`."""
    hints = typing.get_type_hints(cls)
    return cls(
        **{
            name: _config_from(hints[name], value) if isinstance(value, dict) else value
            for name, value in settings.items()
        }
    )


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
    elif (type(model), type(getattr(model, "config", None))) == _classes(type(model).__name__):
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
    return description if eqx.tree_equal(_built(description), shapes) else None


def model_from(description: dict[str, Any], file: str) -> Any:
    """The model as shapes, in inference mode. `file` is where the description was read."""
    with interpreting(file):
        check_counts(description["config"], file)
        model = _built(description)
        Extras.of(getattr(model, "config", model))  # which is JSON within the JSON
        return model


def _built(description: dict[str, Any]) -> Any:
    def make(key: Any) -> Any:
        family, settings = description["family"], dict(description["config"])
        if family == "MLP":
            settings["activation"] = ACTIVATIONS[settings["activation"]]
            model = models.MLP(**settings, key=key)
        else:
            classes: Any = _classes(family)
            model = classes[0](_config_from(classes[1], settings), key=key)
        for name in description.get("new", []):
            model = eqx.tree_at(operator.attrgetter(name), model, replace_fn=mark_as_new)
        for path, options in description["adapters"].items():
            model = lora.apply(model, path, **options, key=key)
        return model

    return eqx.nn.inference_mode(eqx.filter_eval_shape(make, jax.random.key(0)))
