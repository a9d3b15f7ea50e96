"""The vendors' kernels: which one applies, and whether it is right on the device at hand."""

import concurrent.futures
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from zoo._base import UsageError, warn
from zoo._kernels.attention.cudnn import attend_by_cudnn
from zoo._kernels.attention.dense import Keys, Queries, attend_densely, zero_where_blind
from zoo._kernels.attention.splash import attend_by_splash
from zoo._kernels.attention.stand_in import is_standing_in
from zoo._kernels.attention.visibility import Pattern, Segments, Visibility
from zoo._kernels.marks import kernel_named
from zoo._kernels.primitives import varying_axes
from zoo._kernels.selector import (
    current_form,
    device_kind,
    fused_kernels_allowed,
    platform,
    without_fused_kernels,
)

T = TypeVar("T")

FUSED = ("splash", "cudnn")
BY_PLATFORM = {"tpu": "splash", "gpu": "cudnn"}
_SHORTEST = 128  # tokens, from which one is taken unasked
_TRIED = 256  # tokens in a trial
_ALLOWED = 0.04  # of the largest value: several roundings to bfloat16
_BEFORE_HOPPER = r"\b(A\d+G?|L4|L40S?|RTX|V100|T4)\b"


def vendor_for(
    asked: str | None, q: Queries, k: Keys, visibility: Visibility, soft_cap: float | None
) -> str | None:
    """The kernel that was asked for; or with none, the accelerator's, if it passes a trial."""
    is_whole = len(q) == len(k) and isinstance(visibility.start, int) and not visibility.start
    if not fused_kernels_allowed() or current_form() == "reference" or not is_whole:
        return None
    if asked in FUSED:
        if obstacle := _obstacle(asked, q, soft_cap):
            raise UsageError(f'implementation="{asked}" {obstacle}, or leave it out.')
        return asked
    name = BY_PLATFORM.get(platform())
    if asked or not name or current_form() != "accelerator" or len(q) < _SHORTEST:
        return None
    if _obstacle(name, q, soft_cap) or varying_axes(q):
        return None
    window = visibility.pattern.window and min(visibility.pattern.window, _TRIED // 3)
    pattern, has_segments = (
        Pattern(visibility.pattern.causal, window),
        visibility.segments is not None,
    )
    trial = _Trial(name, device_kind(), q.dtype, q.shape[-1], pattern, has_segments, soft_cap)
    return name if _passes(trial) else None


def _obstacle(name: str, q: Queries, soft_cap: float | None) -> str:
    """Why a fused kernel cannot run, with the remedy; empty if it can."""
    if name == "splash":
        if q.dtype not in (jnp.float32, jnp.bfloat16):
            return f"cannot compute in {q.dtype}. Use bfloat16 or float32"
        return 'is for TPUs. On GPUs use "cudnn"' if platform() == "gpu" else ""
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cannot compute in {q.dtype}. Use compute_dtype=bfloat16"
    largest = 128 if re.search(_BEFORE_HOPPER, device_kind()) else 256
    if q.shape[-1] % 8 or q.shape[-1] > largest:
        return f"cannot take the head size {q.shape[-1]}. Use a multiple of 8, up to {largest}"
    if soft_cap is not None:
        return 'cannot apply a soft_cap. On TPUs use "splash"'
    return "" if platform() == "gpu" else 'needs an NVIDIA GPU. On TPUs use "splash"'


def attend_by_vendor(
    name: str, q: Queries, k: Keys, v: Keys, visibility: Visibility, soft_cap: float | None
) -> Queries:
    if name == "cudnn":
        with kernel_named("cuDNN, estimated and not compiled" if is_standing_in() else "cuDNN"):
            out = attend_by_cudnn(q, k, v, visibility)
    else:
        with kernel_named("splash" if platform() == "tpu" else "splash, interpreted"):
            out = attend_by_splash(q, k, v, visibility, soft_cap)
    if visibility.segments is None:
        return out
    return zero_where_blind(out, visibility.matrix(len(q), len(k)))


class _Trial(NamedTuple):
    """All that makes one use of a kernel differ from another, but for the counts."""

    name: str
    device_kind: str
    dtype: Any
    size: int
    pattern: Pattern
    has_segments: bool
    soft_cap: float | None


@functools.cache
def _passes(trial: _Trial) -> bool:
    devices = [device for device in jax.local_devices() if device.device_kind == trial.device_kind]
    if not devices:  # the program is only being compiled
        return True
    # In a thread of its own, it is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(_error_in, trial, devices[0]).result()
            fault = None if error <= _ALLOWED else f"differs from the reference by {error:.0%}"
        except Exception as raised:  # each stage of a compiler has its own kinds
            fault = f"raises {_first_line(raised)}"
    if fault is not None:
        _say_portable(f"On this {trial.device_kind}, the {trial.name} kernel {fault}")
    return fault is None


def _error_in(trial: _Trial, device: Any) -> float:
    """The largest in the output or a gradient, as a share of the largest value there."""
    shapes = [(_TRIED, heads, trial.size) for heads in (4, 2, 2, 4)]
    random, texts = np.random.default_rng(0), np.int32(np.arange(_TRIED) > 0.4 * _TRIED)
    *inputs, d_out = (random.normal(size=shape).astype(trial.dtype) for shape in shapes)

    def results(attend: Callable[..., Queries], dtype: Any) -> list[np.ndarray]:
        def run(inputs: list[Any], d_out: Any, texts: Any) -> Any:
            seen = Visibility(trial.pattern, Segments(texts, texts) if trial.has_segments else None)
            out, pull = jax.vjp(lambda *x: attend(*x, seen, trial.soft_cap), *inputs)
            return out, *pull(d_out)

        given = [x.astype(dtype) for x in inputs], d_out.astype(dtype), texts
        return [np.asarray(x, np.float32) for x in jax.jit(run)(*jax.device_put(given, device))]

    found = results(functools.partial(attend_by_vendor, trial.name), trial.dtype)
    with jax.default_matmul_precision("highest"):
        expected = results(attend_densely, np.float32)
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in pairs]))


def or_portable(function: Callable[[], T]) -> T:
    """`function()`; or if that raises only with a vendor's kernel, without one.

    Such a kernel has only first derivatives, in reverse mode.
    """
    if platform() not in BY_PLATFORM:
        return function()
    try:
        return function()
    except UsageError:
        raise
    except Exception as error:
        reason = _first_line(error)
    with without_fused_kernels():
        result = function()
    _say_portable(f"With a fused kernel, this step raises {reason}")
    return result


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _say_portable(why: str) -> None:
    warn(f"{why}. The portable form of attention runs instead, which is slower.", stacklevel=1)
