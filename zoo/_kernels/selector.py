"""Which form of each kernel runs. No other code asks which platform it is tracing for."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax

from zoo._errors import UsageError

T = TypeVar("T")
Form = Literal["reference", "cpu", "accelerator"]
Platform = Literal["cpu", "gpu", "tpu"]
FORMS: tuple[Form, ...] = ("reference", "cpu", "accelerator")

# Part of the key of JAX's caches, so a function that was traced for one form is traced again.
_forced = jax.make_user_context(default_value=None)
_portable = jax.make_user_context(default_value=False)


def platform() -> Platform:
    """That of the mesh's devices, or without a mesh of JAX's own."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    kind = (jax.default_backend() if device is None else device.device_kind).lower()
    if kind == "cpu":
        return "cpu"
    return "tpu" if kind.startswith("tpu") else "gpu"


def current_form() -> Form:
    """That of `using`; else that of the platform."""
    if _forced.value is not None:
        return _forced.value
    return "cpu" if platform() == "cpu" else "accelerator"


def using(form: Form) -> contextlib.AbstractContextManager[None]:
    """Within this context, every kernel takes this form, on any devices."""
    if form not in FORMS:
        raise UsageError(f"{form!r} is no form of the kernels. Choose from {', '.join(FORMS)}.")
    return _forced(form)


def select(*, reference: T, cpu: T, accelerator: T) -> T:
    return {"reference": reference, "cpu": cpu, "accelerator": accelerator}[current_form()]


def when_compiled(*operands: Any, for_tpu: Callable[..., T], otherwise: Callable[..., T]) -> T:
    """Calls one of two functions, by the platform that the program is lowered for in the end."""
    return jax.lax.platform_dependent(*operands, tpu=for_tpu, default=otherwise)


def without_fused_kernels() -> contextlib.AbstractContextManager[None]:
    """Within this context, a layer that asks for a vendor's kernel gets the portable one."""
    return _portable(True)


def fused_kernels_allowed() -> bool:
    return not _portable.value
