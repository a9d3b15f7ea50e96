"""What the transformers of images share: patches as tokens, and their positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo._base import UsageError
from zoo._kernels import add_shared


def token_count(image_size: int, patch_size: int) -> int:
    """With the class token."""
    if image_size < patch_size:
        raise UsageError(f"patch_size={patch_size} is more than image_size={image_size}.")
    return (image_size // patch_size) ** 2 + 1


def as_tokens(
    patches: Float[Array, "dim rows columns"],
    class_token: Float[Array, " dim"],
    positions: Float[Array, "stored dim"],
) -> Float[Array, "tokens dim"]:
    """The class token and the patches, each with its position added."""
    if not patches.size:
        raise UsageError("The image is smaller than one patch. Load it at a larger size.")
    tokens = jnp.pad(patches.reshape(len(patches), -1).T, [(1, 0), (0, 0)])
    return add_shared(tokens, positions_at(positions, *patches.shape[1:]).at[0].add(class_token))


def positions_at(table: Float[Array, "stored dim"], rows: int, columns: int) -> Array:
    """The class token's position and a square of others, interpolated for this many patches."""
    side = round((len(table) - 1) ** 0.5)
    if (rows, columns) == (side, side):
        return jnp.asarray(table)
    grid = table[1:].reshape(side, side, -1)
    down, across = _bicubic(rows, side), _bicubic(columns, side)
    grid = jnp.einsum("yi,xj,ijd->yxd", down, across, grid, precision="highest").astype(grid.dtype)
    return jnp.concatenate([table[:1], grid.reshape(rows * columns, -1)])


def _bicubic(new: int, old: int) -> Float[np.ndarray, "new old"]:
    """Interpolates as PyTorch does, which JAX does not: with a = -0.75, and the edges repeated."""
    centres, a = (np.arange(new) + 0.5) * old / new - 0.5, -0.75
    matrix = np.zeros((new, old), np.float32)
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres).astype(int) + offset
        d = abs(centres - taps)
        near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
        np.add.at(matrix, (np.arange(new), taps.clip(0, old - 1)), np.where(d <= 1, near, far))
    return matrix
