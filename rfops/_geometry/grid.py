"""Regular grids of voxels."""

from collections.abc import Sequence

import numpy as np

from rfops._core.arrays import Array
from rfops._core.validation import estimate_rounding_error, to_finite_float64

MAX_VOXEL_COUNT = 1 << 36


class Grid:
    """A regular grid with `numpy.linspace(lo, hi, n)` on each axis, so both ends are included.

    Parameters
    ----------
    lo, hi
        First and last position on the axes x, y and optionally z, in metres. Two axes mean z = 0.
    shape
        Voxels on each axis. An axis of size 1 needs `lo == hi`.
    """

    def __init__(self, lo: Array, hi: Array, shape: Sequence[int]) -> None:
        first, last, sizes = (
            to_finite_float64(lo, "lo"),
            to_finite_float64(hi, "hi"),
            to_finite_float64(shape, "shape"),
        )
        if sizes.shape not in ((2,), (3,)) or not first.shape == last.shape == sizes.shape:
            raise ValueError(
                "lo, hi and shape must each hold two or each hold three values, "
                f"got shapes {first.shape}, {last.shape} and {sizes.shape}"
            )
        if (sizes < 1).any() or (sizes % 1).any():
            raise ValueError(f"shape must hold positive integers, got {sizes.tolist()}")
        if sizes.prod() > MAX_VOXEL_COUNT:
            raise ValueError(
                f"shape must give at most {MAX_VOXEL_COUNT:.1e} voxels, got {sizes.prod():.1e}, whose image "
                f"would need {8 * sizes.prod() / 1e9:,.0f} GB of memory"
            )
        for axis in np.flatnonzero((sizes == 1) & (first != last)):
            raise ValueError(
                f"axis {'xyz'[axis]} has size 1 and needs lo == hi, got {first[axis]} and {last[axis]}"
            )
        self._lo, self._hi = tuple(first.tolist()), tuple(last.tolist())
        self._shape = tuple(int(size) for size in sizes)
        self._rounding_error = max(estimate_rounding_error(lo, first), estimate_rounding_error(hi, last))

    @property
    def lo(self) -> tuple[float, ...]:
        """The first position on each axis, in metres."""
        return self._lo

    @property
    def hi(self) -> tuple[float, ...]:
        """The last position on each axis, in metres."""
        return self._hi

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of voxels on each axis."""
        return self._shape

    @property
    def axes(self) -> tuple[np.ndarray, ...]:
        """The positions along each axis, in metres."""
        return tuple(map(np.linspace, self.lo, self.hi, self.shape))

    def __repr__(self) -> str:
        return f"Grid(lo={self.lo}, hi={self.hi}, shape={self.shape})"


def list_positions(grid: Grid) -> np.ndarray:
    """Return every voxel's position, as (*grid.shape, 3)."""
    axes = (*grid.axes, np.zeros(1))[:3]
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(*grid.shape, 3)
