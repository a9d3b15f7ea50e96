"""Which form of each kernel runs. No other code asks which platform it is tracing for."""

import contextlib
from typing import Literal, TypeVar

import jax

from zoo._errors import UsageError

T = TypeVar("T")
Form = Literal["reference", "cpu", "accelerator"]
FORMS: tuple[Form, ...] = ("reference", "cpu", "accelerator")

# Part of the key of JAX's caches, so a function that was traced for one form is traced again.
_forced = jax.make_user_context(default_value=None)


def current_form() -> Form:
    """That of `using`; else that of the mesh's devices, or without a mesh of JAX's own."""
    if _forced.value is not None:
        return _forced.value
    device = jax.sharding.get_abstract_mesh().abstract_device
    platform = jax.default_backend() if device is None else device.device_kind
    return "cpu" if platform == "cpu" else "accelerator"


def using(form: Form) -> contextlib.AbstractContextManager[None]:
    """Within this context, every kernel takes this form, on any devices."""
    if form not in FORMS:
        raise UsageError(f"{form!r} is no form of the kernels. Choose from {', '.join(FORMS)}.")
    return _forced(form)


def select(*, reference: T, cpu: T, accelerator: T) -> T:
    return {"reference": reference, "cpu": cpu, "accelerator": accelerator}[current_form()]
