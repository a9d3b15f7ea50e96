"""Describing a model of a known family in JSON, so that a run can be used without its recipe."""

import dataclasses
import json
import operator
import typing
from typing import Any

import equinox as eqx
import jax

from zoo import lora, models
from zoo._base import MALFORMED, UsageError, interpreting, plain_class
from zoo._pretrained import check_counts
from zoo._sharding import parts_of
from zoo.models import ACTIVATIONS, Extras, family_named, family_of, is_ours
from zoo.nn import bits_of, mark_as_new, new_layers, quantize

_WITHOUT_A_FAMILY = {"MLP": models.MLP, "CNN": models.CNN}
_CHECKPOINT = "checkpoint"  # a registered family's config.json, which gives its config's class


def _class_named(name: str) -> type | None:
    family = family_named(name)
    return _WITHOUT_A_FAMILY.get(name, None if family is None else family.model)


def is_known(description: dict[str, Any]) -> bool:
    return _class_named(str(description.get("family"))) is not None


def is_of_ours(description: dict[str, Any]) -> bool:
    return _CHECKPOINT not in description


def _config_from(cls: type, settings: dict[str, Any]) -> Any:
    """Undoes `dataclasses.asdict`."""
    hints = typing.get_type_hints(cls)
    return cls(
        **{
            name: _config_from(hints[name], value) if isinstance(value, dict) else value
            for name, value in settings.items()
        }
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _config_of(model: Any) -> dict[str, Any] | None:
    """A registered family's is what its config.json says, and the fields that then differ."""
    cls, family = plain_class(model), family_of(model)
    if _class_named(cls.__name__) is not cls:
        return None
    if cls is models.MLP:
        first, activation = model.layers[0], model.activation
        settings = {
            "sizes": [first.in_features, *(layer.out_features for layer in model.layers)],
            "activation": next((k for k, f in ACTIVATIONS.items() if f is activation), "relu"),
            "dropout": model.dropout.p,
            "use_bias": first.bias is not None,
            "split_bias": first.split_bias,
        }
        return {"config": settings}
    if family is None or is_ours(family):
        return {"config": dataclasses.asdict(model.config)}
    stored = json.loads(json.dumps(family.write_config(model.config)))
    read = vars(family.read_config(stored, None))
    changed = {name: x for name, x in vars(model.config).items() if x != read[name]}
    changed |= {"origin": model.config.origin} if "origin" in read else {}
    return {"config": changed, _CHECKPOINT: stored}


def describe_model(model: Any) -> dict[str, Any] | None:
    """None for a model that `model_from` would not rebuild exactly."""
    adapters = {
        path: {"rank": layer.a.shape[-2], "alpha": layer.scale * layer.a.shape[-2]}
        for path, layer in parts_of(model, lora.Adapted).items()
    }
    new = [path.removesuffix(".base") for path in new_layers(model)]
    try:
        if (config := _config_of(model)) is None:
            return None
        description = {"family": type(model).__name__, **config, "adapters": adapters, "new": new}
        if bits := bits_of(model):
            description["bits"] = bits
        for table in parts_of(model, lora.AdaptedTokens).values():
            description["tokens"] = table.tokens
        rebuilt = _built(json.loads(json.dumps(description)))
    except MALFORMED:  # a config or a layer of the user's own, which JSON does not hold
        return None
    shapes = eqx.nn.inference_mode(eqx.filter_eval_shape(lambda: model))
    return description if eqx.tree_equal(rebuilt, shapes) else None


def model_from(description: dict[str, Any], file: str) -> Any:
    """The model as shapes, in inference mode. `file` is where the description was read."""
    if not is_known(description):
        raise UsageError(
            f"{file} has a model of the family {description.get('family')}, which is not "
            "registered. Name the file that registers it: zoo --import FILE.py ..."
        )
    with interpreting(file):
        check_counts(description["config"], file)
        model = _built(description)
        Extras.of(getattr(model, "config", model))  # which is JSON within the JSON
        return model


def _built(description: dict[str, Any]) -> Any:
    def make(key: Any) -> Any:
        family, settings = description["family"], dict(description["config"])
        cls: Any = _class_named(family)
        if cls is models.MLP:
            settings["activation"] = ACTIVATIONS[settings["activation"]]
            model = models.MLP(**settings, key=key)
        elif is_of_ours(description):
            model = cls(
                _config_from(typing.get_type_hints(cls.__init__)["config"], settings), key=key
            )
        else:
            read = family_named(family).read_config(description[_CHECKPOINT], None)  # type: ignore[union-attr]
            changes = {name: _as_tuples(value) for name, value in settings.items()}
            model = cls(dataclasses.replace(read, **changes), key=key)
        for name in description.get("new", []):
            model = eqx.tree_at(operator.attrgetter(name), model, replace_fn=mark_as_new)
        if description.get("bits"):
            model = quantize(model, description["bits"])
        for path, options in description["adapters"].items():
            model = lora.apply(model, path, **options, key=key)
        return lora.with_tokens(model, description.get("tokens", ()))

    return eqx.nn.inference_mode(eqx.filter_eval_shape(make, jax.random.key(0)))
