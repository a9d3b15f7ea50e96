"""Choosing the classes of dimensions to split."""

import collections
import random
from collections.abc import Hashable, Iterable

from zoo._analysis.infer.graph import Dim, Graph

# What a byte that moves is worth, as a share of the model's own arithmetic per byte of its
# products' results. No device's figures would do: they would split a small model not at all.
_PRICE_OF_TRAFFIC = 0.2
_ATTEMPTS_PER_CLASS = 20


class Choice:
    """A set of classes, with its score: arithmetic saved, less the price of the bytes moved."""

    def __init__(self, graph: Graph, candidates: set[Dim]):
        # Each term has a worth, which counts once if any of its classes is chosen.
        self.worth: dict[Hashable, float] = {}
        self.terms: dict[Dim, set[Hashable]] = {dim: set() for dim in candidates}
        total = sum(saving.flops for saving in graph.savings)
        price = _PRICE_OF_TRAFFIC * total / max(graph.product_bytes, 1)
        for number, saving in enumerate(graph.savings):
            self._add(number, saving.flops * (1 - 1 / graph.devices), map(graph.find, saving.dims))
        for traffic in graph.traffic:
            self._add(traffic.transfer, -price * traffic.bytes, [graph.find(traffic.dim)])
        self.rivals = _rivals(graph, candidates)
        self.chosen: set[Dim] = set()
        self.uses: collections.Counter[Hashable] = collections.Counter()
        self.score, self.least_gain = 0.0, 1e-9 * total

    def _add(self, term: Hashable, worth: float, classes: Iterable[Dim]) -> None:
        for dim in self.terms.keys() & set(classes):
            self.worth[term] = worth
            self.terms[dim].add(term)

    def flip(self, dim: Dim) -> None:
        self.score += self.gain(dim)
        self.chosen ^= {dim}
        for term in self.terms[dim]:
            self.uses[term] += 1 if dim in self.chosen else -1

    def gain(self, dim: Dim) -> float:
        """Of flipping it."""
        if dim in self.chosen:
            return -sum(self.worth[term] for term in self.terms[dim] if self.uses[term] == 1)
        return sum(self.worth[term] for term in self.terms[dim] if not self.uses[term])

    def improve(self, among: Iterable[Dim]) -> None:
        """Greedily, until no single flip gains."""
        among = sorted(among)
        while among:
            allowed = [dim for dim in among if self.chosen.isdisjoint(self.rivals[dim])]
            best = max(allowed, key=self.gain, default=None)
            if best is None or self.gain(best) <= self.least_gain:
                return
            self.flip(best)


def _rivals(graph: Graph, candidates: set[Dim]) -> dict[Dim, set[Dim]]:
    """Two classes that meet in one activation cannot both be split; nor one that meets itself.

    In a weight they can. It is split along one of them, and its product pays for both.
    """
    rivals: dict[Dim, set[Dim]] = {dim: set() for dim in candidates}
    for value in (value for value in graph.values if value.is_activation):
        classes = [found for dim in value.dims if (found := graph.find(dim)) in candidates]
        for i, dim in enumerate(classes):
            rivals[dim].update(classes[:i], classes[i + 1 :])
    return rivals


def choose(graph: Graph, candidates: set[Dim], given: set[Dim]) -> set[Dim]:
    """Starts greedily. Then it forces in one class at a time, and keeps what that improves."""
    choice = Choice(graph, candidates | given)
    for dim in sorted(given):
        choice.flip(dim)
    free = {dim for dim in candidates - given if choice.rivals[dim].isdisjoint({dim, *given})}
    sharing = collections.defaultdict(set)
    for dim in free:
        for term in choice.terms[dim]:
            sharing[term].add(dim)
    near = {
        dim: free & choice.rivals[dim].union(*(sharing[t] for t in choice.terms[dim]), [dim])
        for dim in free
    }
    choice.improve(free)
    generator, order = random.Random(0), sorted(free)
    for _ in range(_ATTEMPTS_PER_CLASS * len(order)):
        before, score, forced = set(choice.chosen), choice.score, generator.choice(order)
        displaced = choice.chosen & near[forced]
        for dim in sorted(displaced ^ ({forced} - before)):
            choice.flip(dim)
        around = set[Dim]().union(near[forced], *(near[dim] for dim in displaced))
        choice.improve(around - displaced - {forced})
        choice.improve(around)
        if choice.score < score - choice.least_gain:  # an equal one is kept, and may lead on
            for dim in sorted(choice.chosen ^ before):
                choice.flip(dim)
    choice.improve(free)
    return choice.chosen
