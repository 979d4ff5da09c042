"""`Holding`: the part of a model that one rank loads."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlxcluster.lm.sizes import Part, Sizes


@dataclass(frozen=True)
class Holding:
    blocks: range
    ends: bool  # The embedding and the head, which a ring's first rank holds.

    @classmethod
    def of_units(cls, sizes: Sizes, units: range, *, ends: bool) -> "Holding":
        edges = [0, *(unit.blocks.stop for unit in sizes.units)]
        return cls(range(edges[units.start], edges[units.stop]), ends)

    @classmethod
    def whole(cls, sizes: Sizes) -> "Holding":
        return cls.of_units(sizes, range(len(sizes.units)), ends=True)

    @property
    def is_empty(self) -> bool:
        return not (self.blocks or self.ends)

    @property
    def layers(self) -> str:
        first, last = self.blocks.start, self.blocks.stop - 1
        return f"{first}-{last}" if last > first else str(first) if self.blocks else ""

    def units(self, sizes: Sizes) -> Sequence[Part]:
        return [unit for unit in sizes.units if unit.blocks.start in self.blocks]

    def weight_bytes(self, sizes: Sizes) -> int:
        own = sum(part.weight_bytes for part in [*self.units(sizes), *[sizes.ends] * self.ends])
        return own + self.copied_bytes(sizes)

    def copied_bytes(self, sizes: Sizes) -> int:
        return 0 if self.ends or self.is_empty else sizes.copied_bytes

    def in_proportion(self, sizes: Sizes, other: Sizes) -> "Holding":
        """The same share of another model."""
        scale = len(other.units) / sizes.units[-1].blocks.stop
        units = range(round(self.blocks.start * scale), round(self.blocks.stop * scale))
        return Holding.of_units(other, units, ends=self.ends)

    def __str__(self) -> str:
        layers = self.layers and f"layer{'s' * (len(self.blocks) > 1)} {self.layers}"
        return ", ".join(filter(None, ["embedding and head" * self.ends, layers])) or "nothing"


NOTHING = Holding(range(0), False)
