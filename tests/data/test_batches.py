import hashlib
import itertools

import numpy as np
import pytest

import zoo
from tests.helpers import assert_equal


def test_mnist_is_whole():
    train, test = zoo.data.load("mnist"), zoo.data.load("mnist", split="test")
    assert (len(train), len(test), train[0]["label"], test[0]["label"]) == (60000, 10000, 5, 7)
    assert (train[0]["image"].shape, train[0]["image"].dtype) == ((28, 28, 1), np.uint8)
    header = np.array([2051, 60000, 28, 28], ">i4").tobytes()
    images = next(iter(zoo.data.batches(train, 60000, shuffle=False)))["image"]
    assert hashlib.md5(header + images.tobytes()).hexdigest() == "6bbc9ace898e44ae57da46a324031adb"


def test_each_epoch_has_every_example_once_in_its_own_order():
    batches = zoo.data.batches([{"n": n, "pair": [n, n]} for n in range(10)], 4, epochs=2)
    listed = list(batches)
    assert [batch["pair"].shape for batch in listed] == [(4, 2), (4, 2), (2, 2)] * 2
    first, second = np.concatenate([batch["n"] for batch in listed]).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert len(batches) == 6
    assert_equal(list(batches), listed)
    assert_equal(list(batches.from_step(4)), listed[4:])


def test_the_order_depends_on_the_seed_alone():
    def order(seed, size):
        batches = zoo.data.batches({"n": np.arange(12)}, size, seed=seed, epochs=None)
        return [n for batch in itertools.islice(batches, 24 // size) for n in batch["n"].tolist()]

    assert order(1, 3) == order(1, 4) != order(2, 4)


def test_mistakes():
    with pytest.raises(ValueError, match="too few"):
        zoo.data.batches([], 4)
    with pytest.raises(ValueError, match="batch_size"):
        zoo.data.batches([1], 0)
