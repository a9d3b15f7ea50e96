"""Which form of each kernel runs. No other code asks which platform it is tracing for.

| Form | What it is |
|---|---|
| reference | The formula, whatever it costs. The checks compare with it |
| plain | The formula, but for what changes the order of cost. A layer has it unless asked |
| cpu, accelerator | Tuned for those devices. zoo's own programs ask for it |
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax

from zoo._base import UsageError

T = TypeVar("T")
Form = Literal["reference", "plain", "cpu", "accelerator"]
Platform = Literal["cpu", "gpu", "tpu"]
FORMS: tuple[Form, ...] = ("reference", "plain", "cpu", "accelerator")

# Part of the key of JAX's caches, so a function that was traced for one form is traced again.
_forced = jax.make_user_context(default_value=None)
_tuned = jax.make_user_context(default_value=False)
_portable = jax.make_user_context(default_value=False)


def device_kind() -> str:
    """That of the mesh's devices, or without a mesh of JAX's own."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (jax.local_devices()[0] if device is None else device).device_kind


def platform() -> Platform:
    device = jax.sharding.get_abstract_mesh().abstract_device
    kind = (jax.default_backend() if device is None else device.device_kind).lower()
    if kind == "cpu":
        return "cpu"
    return "tpu" if kind.startswith("tpu") else "gpu"


def tuned_form() -> Form:
    return "cpu" if platform() == "cpu" else "accelerator"


def current_form() -> Form:
    if _forced.value is not None:
        return _forced.value
    is_explicit = bool(jax.sharding.get_abstract_mesh().explicit_axes)  # tuned forms reshape freely
    return tuned_form() if _tuned.value and not is_explicit else "plain"


def is_tuned() -> bool:
    return current_form() in ("cpu", "accelerator")


@contextlib.contextmanager
def tuned_kernels() -> Iterator[None]:
    """Gives zoo's layers the forms that `Trainer` and `generate` use, tuned for the devices.

    The results are the same within rounding. Use it around a step of your own, or as a decorator.
    It is not for `jax.export` or `jet`, which need the plain forms.

    Example:
        `with zoo.tuned_kernels(): model, opt_state = step(model, opt_state, batch)`
    """
    with _tuned(True):
        yield


def using(form: Form) -> contextlib.AbstractContextManager[None]:
    """Within this context, every kernel takes this form, on any devices."""
    if form not in FORMS:
        raise UsageError(f"{form!r} is no form of the kernels. Choose from {', '.join(FORMS)}.")
    return _forced(form)


def select(*, plain: T, cpu: T, accelerator: T) -> T:
    """For a kernel whose plain form is its reference."""
    return {"cpu": cpu, "accelerator": accelerator}.get(current_form(), plain)


def when_compiled(*operands: Any, for_tpu: Callable[..., T], otherwise: Callable[..., T]) -> T:
    """Calls one of two functions, by the platform that the program is lowered for in the end."""
    return jax.lax.platform_dependent(*operands, tpu=for_tpu, default=otherwise)


def without_fused_kernels() -> contextlib.AbstractContextManager[None]:
    """Within this context, a layer that asks for a vendor's kernel gets the portable one."""
    return _portable(True)


def fused_kernels_allowed() -> bool:
    return not _portable.value
