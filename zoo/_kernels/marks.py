"""What a kernel tells `zoo.explain`, through the names of the scopes that it runs in.

Those names reach both the traced program and the compiled one, and change neither.
"""

import contextlib
import re

import jax

Scope = contextlib.AbstractContextManager[None]


def kernel_named(name: str) -> Scope:
    return jax.named_scope(f"zoo_kernel[{name}]")


def costing(flops: float) -> Scope:
    """Each loop or vendor's kernel in this scope does so much arithmetic, on one device."""
    return jax.named_scope(f"zoo_flops[{flops:.0f}]")


def running_share(share: float) -> Scope:
    """The code in this scope is under a condition, which holds for this share of its runs."""
    return jax.named_scope(f"zoo_share[{share:.6f}]")


def padded_rows(real: int, padded: int) -> Scope:
    """The code in this scope gets a batch that was filled up. That work is not the model's."""
    return jax.named_scope(f"zoo_real[{real / padded:.6f}]")


def _last(mark: str, scopes: str) -> str | None:
    found = re.findall(rf"{mark}\[(.*?)\]", scopes)
    return found[-1] if found else None


def kernel_in(scopes: str) -> str | None:
    return _last("zoo_kernel", scopes)


def cost_in(scopes: str) -> float | None:
    flops = _last("zoo_flops", scopes)
    return None if flops is None else float(flops)


def share_in(scopes: str) -> float:
    return float(_last("zoo_share", scopes) or 1)


def real_share_in(scopes: str) -> float:
    return float(_last("zoo_real", scopes) or 1)
