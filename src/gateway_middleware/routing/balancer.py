"""Load balancing among the members of a weighted split."""

from collections.abc import Sequence
from math import inf
from random import Random


class WeightedRoundRobin:
    """Smooth weighted round robin, so that the ratios hold over a few requests and not only on average."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = weights
        self._total_weight = sum(weights)
        self._credits = [0.0 if weight else -inf for weight in weights]
        self._random = Random(0)

    def get_next_order(self) -> list[int]:
        """Return the members' indexes in the next request's order. A member of weight zero is a standby."""
        credits = self._credits
        for index, weight in enumerate(self._weights):
            credits[index] += weight
        first = credits.index(max(credits))
        credits[first] -= self._total_weight
        others = [index for index in range(len(credits)) if index != first]
        return [first, *(sorted(others, key=self._draw_rank) if len(others) > 1 else others)]

    def _draw_rank(self, index: int) -> float:
        """Whichever members are full, each of the others ranks first in proportion to its weight."""
        weight = self._weights[index]
        return self._random.expovariate(weight) if weight else inf
