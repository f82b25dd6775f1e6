// Voxel positions, in the image's order or in tiles.
#pragma once

#include "common/types.cuh"

namespace rfops {

// A point list is a grid of shape (count, 1, 1).
struct Voxels {
  Span<const double> coordinates;  // a grid's three axes end to end, or points as (count, 3)
  int64_t nx, ny, nz;
  bool is_list;
  RFOPS_FIELDS(coordinates, nx, ny, nz, is_list)

  __host__ __device__ int64_t get_count() const { return nx * ny * nz; }

  __device__ Point get_position(int64_t x, int64_t y, int64_t z) const {
    if (is_list) return {coordinates[3 * x], coordinates[3 * x + 1], coordinates[3 * x + 2]};
    return {coordinates[x], coordinates[nx + y], coordinates[nx + ny + z]};
  }

  // An index past the end gets the last position.
  __device__ Point get_position(int64_t index) const {
    const int64_t clamped = index < get_count() ? index : get_count() - 1, line = clamped / nz;
    return get_position(line / ny, line % ny, clamped % nz);
  }
};

struct Voxel {
  Point position;
  int64_t index;  // -1 past the end of a tile
};

struct Tile {
  int64_t x, y, z, nx, ny, nz;  // first index and size on each axis

  __device__ int get_count() const { return int(nx * ny * nz); }
};

struct BoundingBox {
  Point low, high;

  __device__ Point get_centre() const { return (low + high) * 0.5; }
  __device__ Point get_nearest_point(Point to) const {
    return {fmin(fmax(to.x, low.x), high.x), fmin(fmax(to.y, low.y), high.y), fmin(fmax(to.z, low.z), high.z)};
  }
};

struct Tiles {
  Voxels voxels;
  Span<const Tile> boxes;
  Span<const BoundingBox> bounds;
  Span<const int64_t> order;  // the permutation of a point list
  RFOPS_FIELDS(voxels, boxes, bounds, order)

  // A slot past the tile's end gets the position of its first voxel.
  __device__ Voxel get_voxel(int64_t tile, int slot) const {
    const Tile& box = boxes[tile];
    const bool is_inside = slot < box.get_count();
    const unsigned n = is_inside ? slot : 0, line = n / unsigned(box.nz);
    const int64_t x = voxels.is_list ? order[box.x + n] : box.x + line / unsigned(box.ny);
    const int64_t y = box.y + line % unsigned(box.ny), z = box.z + n % unsigned(box.nz);
    return {voxels.get_position(x, y, z), is_inside ? (x * voxels.ny + y) * voxels.nz + z : -1};
  }
};

}  // namespace rfops
