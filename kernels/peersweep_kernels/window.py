"""The shapes of Caffe2's SpatialNarrowAs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

Shape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Window:
    """The top-left corner of every (H, W) plane of an (N, C, H, W) tensor."""

    source_shape: Shape
    shape: Shape

    @classmethod
    def of(cls, a_shape: Sequence[int], b_shape: Sequence[int]) -> Self:
        """A narrowed as B, where B is (N, C, H, W), or (N, H, W) to take every channel of A."""

        def misfit(reason: str) -> ValueError:
            return ValueError(f"cannot narrow A {tuple(a_shape)} as B {tuple(b_shape)}: {reason}")

        if len(a_shape) != 4:
            raise misfit("A must be 4-D, (N, C, H, W)")
        if len(b_shape) not in (3, 4):
            raise misfit("B must be 4-D, (N, C, H, W), or 3-D, (N, H, W)")
        if min(*a_shape, *b_shape) < 0:
            raise misfit("a dimension is negative")
        batch, channels, source_height, source_width = a_shape
        height, width = b_shape[-2:]
        if b_shape[0] != batch:
            raise misfit(f"the batch sizes differ, {batch} and {b_shape[0]}")
        if len(b_shape) == 4 and b_shape[1] != channels:
            raise misfit(f"the channels differ, {channels} and {b_shape[1]}")
        if height > source_height:
            raise misfit(f"B's height, {height}, exceeds A's, {source_height}")
        if width > source_width:
            raise misfit(f"B's width, {width}, exceeds A's, {source_width}")
        return cls((batch, channels, source_height, source_width), (batch, channels, height, width))

    @property
    def source_count(self) -> int:
        return prod(self.source_shape)

    @property
    def count(self) -> int:
        return prod(self.shape)
