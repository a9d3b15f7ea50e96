"""MNIST, tensor parallel: the first hidden layer is split by column and the second by row.

The model and the loss are those of mnist-dp. Only the depth and the mesh differ.
"""

import dataclasses

from zoo.recipes import mnist_dp

MESH = "data=2,tensor=2"


@dataclasses.dataclass(frozen=True)
class Config(mnist_dp.Config):
    hidden: tuple[int, ...] = (512, 512)
    learning_rate: float = 4e-3


build = mnist_dp.build
