from pathlib import Path

import jax.numpy as jnp
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import zoo
from tests.helpers import KEY, draws, llama, mesh, script, tokens
from zoo.testing import strategies as zs


@pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
@given(
    zs.meshes(min_devices=4),
    zs.sizes(8),
    zs.dtypes(),
    zs.optimizers(),
    st.booleans(),
    st.booleans(),
)
@example(mesh(pipeline=2, context=2, expert=2), 8, jnp.bfloat16, optax.adam(1e-2), True, True)
@draws(1)
@pytest.mark.slow
def test_the_axes_compose_with_everything(on, size, dtype, optimizer, remat, adapt):
    # In bfloat16 a router's near-tie can fall either way, so there every expert is chosen.
    top_k = 2 if dtype == jnp.float32 else 4
    model = llama(
        "Mixtral",
        num_experts=4,
        top_k=top_k,
        num_kv_heads=2,
        remat=remat,
        sliding_window=9,
        init_std=0.1,
    )
    options = {"compute_dtype": dtype, "accumulation_steps": 2 if size % 2 == 0 else 1}
    if adapt:
        model = zoo.lora.apply(model, "**.attention.*", 2, key=KEY)
        options["trainable"] = zoo.lora.trainable(model)
    batch = {"tokens": tokens(size, 19), "segment_ids": tokens(size, 19, vocab=2).cumsum(1) // 4}
    zoo.testing.assert_same_training(
        model, zoo.losses.language_modeling, batch, on, optimizer, kernels=["cpu"], **options
    )


@pytest.mark.slow
def test_mixtral_on_64_devices_with_every_axis_at_2():
    source = """
import zoo
zoo.use_cpu_devices(64)
from tests.helpers import held, llama, tokens
mesh = zoo.make_mesh(data=2, fsdp=2, tensor=2, context=2, expert=2, pipeline=2)
model, batch = llama("Mixtral", num_experts=4, remat=True), {"tokens": tokens(16, 16)}
loss = zoo.losses.language_modeling
zoo.testing.assert_same_training(model, loss, batch, mesh, kernels=["accelerator"])
print(held(zoo.shard(model, mesh).blocks.layers.feed_forward.up))
"""
    assert script(source, cwd=Path(__file__).parents[2]) == "(1, 2, 24, 16)\n"
