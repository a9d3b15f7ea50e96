import sys

import pytest

from tests.helpers import script

STEPS = """
import resource
import jax, jax.numpy as jnp, numpy as np, optax, zoo

def loss(model, x, key):
    return (jnp.tanh(zoo.batched(model)(x)) ** 2).mean()

zoo.use_cpu_devices(1)
trainer = zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=1))
key = jax.random.key(0)
state = trainer.init(zoo.models.MLP((2, 4096, 2), key=key), key=key)
for step in range(30):
    state, metrics = trainer.step(state, np.ones((8192, 2), "f4"))
    float(metrics["loss"])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.ci
@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's allocator is set up")
def test_later_steps_take_no_more_memory_than_the_first():
    first, *_, last = map(int, script(STEPS).split())
    hidden = 8192 * 4096 * 4
    assert last - first < hidden
