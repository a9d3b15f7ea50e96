"""Examples made of token sequences of different lengths."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from zoo._base import plural, power_of_two
from zoo.data._source import AbstractSource, blocks_of, checksum
from zoo.data._spool import Ragged

_SHORTEST = 32  # tokens in a padded batch


@dataclasses.dataclass(frozen=True, eq=False)
class Padded(AbstractSource):
    """Each field of a batch is padded on the right with -1, to a power of two or to `length`.

    A field that has a name in `masks` is padded with 0 instead, and has a mask of that name.
    """

    sequences: Ragged  # each example's fields in turn
    fields: tuple[str, ...]
    masks: Mapping[str, str]
    length: int
    cut: int = 0  # examples that were longer, and lost an end
    added_tokens: tuple[int, ...] = ()
    in_memory = True
    pads_batches = True

    @classmethod
    def of(
        cls,
        examples: Iterable[Sequence[Sequence[int]]],
        fields: Sequence[str],
        masks: Mapping[str, str],
        length: int,
    ) -> Self:
        """Each example has a sequence for each of the `fields`."""
        arrays = (np.array(sequence) for example in examples for sequence in example)
        return cls(Ragged.collect(arrays, (), np.int32), tuple(fields), masks, length)

    def __len__(self) -> int:
        return len(self.sequences) // len(self.fields)

    def __getitem__(self, index: Any) -> dict[str, np.ndarray]:
        starts = [range(len(self))[i] * len(self.fields) for i in np.ravel(index)]
        batch = {}
        for offset, name in enumerate(self.fields):
            batch[name] = padded([self.sequences[at + offset] for at in starts], self.length)
            if name in self.masks:
                batch[self.masks[name]], batch[name] = batch[name] >= 0, batch[name].clip(0)
        return batch if np.ndim(index) else {name: x[0] for name, x in batch.items()}

    def fingerprint(self) -> int:
        return checksum([self.sequences.bounds, checksum(blocks_of(self.sequences.values))])

    def __str__(self) -> str:
        return f"{plural(len(self), 'example')}, {self.cut:,} cut to {self.length} tokens"


def padded(sequences: Sequence[Any], limit: int, finely: bool = False) -> np.ndarray:
    """Each length costs a compilation, so they are powers of two; `finely` adds those between."""
    longest = max(1, *map(len, sequences))
    power = power_of_two(longest)
    step = max(_SHORTEST // 2, power // 4) if finely else max(_SHORTEST, power)
    found = np.full((len(sequences), min(-(-longest // step) * step, limit)), -1, np.int32)
    for row, sequence in zip(found, sequences, strict=True):
        row[: len(sequence)] = sequence
    return found
