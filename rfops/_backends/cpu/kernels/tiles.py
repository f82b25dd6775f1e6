"""Copies one tile of voxels between the caller's layout and a worker's buffers.

A tile's values are (slot, item) complex numbers, for one batch group. `TileLayout` assigns the slots.
"""

from typing import Any, NamedTuple

from rfops._backends.cpu.jit.primitives import (
    disable_unrolling,
    fill_zeros,
    get_static_value,
    get_subspan,
    prefetch,
)
from rfops._backends.cpu.jit.simd import Index, Span, concatenate
from rfops._backends.cpu.jit.tracing import jit, jit_inline, traced
from rfops._backends.cpu.tables.tile_layout import EXTENT_COLUMNS, TileLayout
from rfops._core.allocation import CACHE_LINE_BYTES
from rfops._planning.tiles import TILE_COLUMNS

TILE_CAPACITY = 2048  # slots
PLANE_PITCH = TILE_CAPACITY + 16  # the padding keeps a tile's planes in different cache sets
ITEMS_PER_PASS = 8  # images are often a power of two apart, and more rows than this overflow a cache set


class Tile(NamedTuple):
    voxel_slots: Any  # (voxel_count, 2) each voxel's index minus `corner`, and its slot
    corner: int
    slot_count: int


@jit_inline
def _load_point_positions(layout: TileLayout, tile: Tile, positions: Any) -> None:
    for i in range(0, len(tile.voxel_slots), 2):
        offset = 3 * (tile.corner + tile.voxel_slots[i])
        for axis in range(3):
            positions[axis * PLANE_PITCH + tile.voxel_slots[i + 1]] = layout.tiles.coordinates[offset + axis]
    for slot in range(len(tile.voxel_slots) // 2, tile.slot_count):
        for axis in range(3):
            positions[axis * PLANE_PITCH + slot] = positions[axis * PLANE_PITCH]


@traced
def _gather_coordinate_pair(coordinates: Span, slot_offsets: Span, plane: Span, slot: Index) -> None:
    plane[slot] = concatenate([coordinates.load(offset, 1) for offset in slot_offsets.load_indices(slot, 2)])


@jit_inline
def _load_axis_positions(coordinates: Any, slot_offsets: Any, plane: Any) -> None:
    if len(coordinates) == 1:
        coordinate = coordinates[0]
        for slot in range(len(slot_offsets)):
            plane[slot] = coordinate
    else:
        for slot in range(0, len(slot_offsets), 2):
            disable_unrolling()
            _gather_coordinate_pair(coordinates, slot_offsets, plane, slot)


@jit_inline
def _get_tile(layout: TileLayout, index: int) -> tuple[Tile, Any, int]:
    """Return a tile as if the voxels were unsorted, its box, and its first column in `slot_offsets`."""
    tiles, box = layout.tiles, get_subspan(layout.tiles.boxes, index * TILE_COLUMNS, TILE_COLUMNS)
    extent = get_subspan(layout.extents, index * EXTENT_COLUMNS, EXTENT_COLUMNS)
    corner = (box[0] * tiles.ny + box[1]) * tiles.nz + box[2]
    voxel_slots = get_subspan(layout.voxel_slots, 2 * extent[2], 2 * extent[3])
    return Tile(voxel_slots, corner, extent[1]), box, extent[0]


@jit
def load_tile(layout: TileLayout, index: int, positions: Any, voxel_slots: Any) -> Tile:
    """Write the tile's x, y and z planes. A sorted point list needs the buffer `voxel_slots`."""
    tile, box, first_column = _get_tile(layout, index)
    tiles, voxel_count, slot_count = layout.tiles, len(tile.voxel_slots) // 2, tile.slot_count
    if len(tiles.order):
        for i in range(voxel_count):
            voxel, slot = tiles.order[tile.corner + i], tile.voxel_slots[2 * i + 1]
            voxel_slots[2 * i], voxel_slots[2 * i + 1] = voxel, slot
        tile = Tile(get_subspan(voxel_slots, 0, 2 * voxel_count), 0, slot_count)
    if layout.is_list:
        _load_point_positions(layout, tile, positions)
        return tile
    for axis, axis_offset in enumerate((0, tiles.nx, tiles.nx + tiles.ny)):
        coordinates = get_subspan(tiles.coordinates, axis_offset + box[axis], box[3 + axis])
        start = axis * (len(layout.slot_offsets) // 3) + first_column
        slot_offsets = get_subspan(layout.slot_offsets, start, slot_count)
        _load_axis_positions(
            coordinates, slot_offsets, get_subspan(positions, axis * PLANE_PITCH, slot_count)
        )
    return tile


_count_voxels_per_line = traced(lambda images: CACHE_LINE_BYTES // (2 * images.element_bytes))


@jit
def prefetch_tile_values(
    images: Any, image_size: int, first_item: int, item_count: int, layout: TileLayout, index: int
) -> None:
    """Prefetch a tile of a grid, whose rows are too short for the hardware prefetcher."""
    if not layout.is_list and index * TILE_COLUMNS < len(layout.tiles.boxes):
        tile = _get_tile(layout, index)[0]
        for item in range(first_item, min(first_item + item_count, len(images) // (2 * image_size))):
            for i in range(0, len(tile.voxel_slots), _count_voxels_per_line(images)):  # twice per cache line
                prefetch(images, 2 * (item * image_size + tile.corner + tile.voxel_slots[i]))


@traced
def _count_items_per_pass(group_size: int) -> int:
    return min(group_size, ITEMS_PER_PASS)


@traced
def _read_items(
    images: Span, source: Index, image_size: Index, values: Span, target: Index, group_size: int
) -> None:
    items = range(min(group_size, ITEMS_PER_PASS))
    values[2 * target] = concatenate([images.load(2 * (source + item * image_size), 2) for item in items])


@traced
def _write_items(
    values: Span, source: Index, images: Span, target: Index, image_size: Index, group_size: int
) -> None:
    for item in range(min(group_size, ITEMS_PER_PASS)):
        images[2 * (target + item * image_size)] = values.load(2 * (source + item), 2)


@traced
def _copy_complex(source: Span, source_index: Index, target: Span, target_index: Index) -> None:
    target[2 * target_index] = source.load(2 * source_index, 2)


@jit
def read_tile_values(
    images: Any, image_size: int, first_item: int, group_size: int, tile: Tile, values: Any
) -> None:
    """Fill `values` from `images`; padding slots and items past the batch get zeros."""
    pitch, step, slots = get_static_value(group_size), _count_items_per_pass(group_size), tile.voxel_slots
    item_count = min(pitch, len(images) // (2 * image_size) - first_item)
    if item_count < pitch or len(slots) < 2 * tile.slot_count:
        fill_zeros(values, 0, 2 * pitch * tile.slot_count)
    vectorized_count = item_count - item_count % step
    for item in range(0, vectorized_count, step):
        start = (first_item + item) * image_size + tile.corner
        for i in range(0, len(slots), 2):
            _read_items(images, start + slots[i], image_size, values, slots[i + 1] * pitch + item, group_size)
    for item in range(vectorized_count, item_count):
        start = (first_item + item) * image_size + tile.corner
        for i in range(0, len(slots), 2):
            _copy_complex(images, start + slots[i], values, slots[i + 1] * pitch + item)


@jit
def write_tile_values(
    values: Any, tile: Tile, images: Any, image_size: int, first_item: int, group_size: int
) -> None:
    pitch, step, slots = get_static_value(group_size), _count_items_per_pass(group_size), tile.voxel_slots
    item_count = min(pitch, len(images) // (2 * image_size) - first_item)
    vectorized_count = item_count - item_count % step
    for item in range(0, vectorized_count, step):
        start = (first_item + item) * image_size + tile.corner
        for i in range(0, len(slots), 2):
            _write_items(
                values, slots[i + 1] * pitch + item, images, start + slots[i], image_size, group_size
            )
    for item in range(vectorized_count, item_count):
        start = (first_item + item) * image_size + tile.corner
        for i in range(0, len(slots), 2):
            _copy_complex(values, slots[i + 1] * pitch + item, images, start + slots[i])
