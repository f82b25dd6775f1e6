// The direct method is Y = T diag(c) R^T at each frequency. A product is one square block of Y at one frequency.
#pragma once

#include "common/image_output.cuh"
#include "common/launch.cuh"
#include "common/propagation.cuh"
#include "common/voxels.cuh"

namespace rfops {

// Rows of the antenna table, which is in the order of the blocks and padded to whole ones.
struct alignas(16) AntennaBlock {
  int first_tx, first_rx, tx_count, rx_count;
};

struct Products {
  Antennas antennas;
  Voxels voxels;
  Span<const AntennaBlock> blocks;
  Span<const double> cycles_per_metre;
  int side, batch_size;
  RFOPS_FIELDS(antennas, voxels, blocks, cycles_per_metre, side, batch_size)

  __host__ __device__ int get_frequency_count() const { return int(cycles_per_metre.size); }
  __host__ __device__ int get_count() const { return int(blocks.size * cycles_per_metre.size); }
  __device__ AntennaBlock get_block(unsigned product) const { return blocks[product / get_frequency_count()]; }
  __device__ double get_cycles_per_metre(unsigned product) const { return cycles_per_metre[product % get_frequency_count()]; }
};

// A thread block makes one product from a split of the voxels.
template <class R>
struct DirectForward {
  Products products;
  ComplexSpan<R> images, partials;  // partials are (split_count, batch_size, products, side, side)
  int split_count;
  RFOPS_FIELDS(products, images, partials, split_count)

  int64_t get_job_count() const { return int64_t(split_count) * products.batch_size * products.get_count(); }
};

struct ForwardJob {
  AntennaBlock block;
  double cycles_per_metre;  // negated, for the forward's sign
  int64_t image, first_voxel, last_voxel;

  // Splits are multiples of `granularity` voxels.
  __device__ ForwardJob(const Products& products, int split_count, int granularity) {
    const unsigned product = blockIdx.x % products.get_count(), rest = blockIdx.x / products.get_count();
    const int64_t voxel_count = products.voxels.get_count();
    const IndexRange range = get_split_range(ceil_div(voxel_count, granularity), split_count, rest / products.batch_size);
    block = products.get_block(product), cycles_per_metre = -products.get_cycles_per_metre(product);
    image = rest % products.batch_size * voxel_count;
    first_voxel = range.first * granularity, last_voxel = min(range.last * granularity, voxel_count);
  }
};

// A thread block sums a split of the products for kThreadTile voxels.
struct AdjointJob {
  int64_t first_voxel;
  unsigned counter, item;
  int split, first_product, last_product;

  __host__ __device__ static int64_t get_count_per_split(const Products& products) {
    return products.batch_size * ceil_div(products.voxels.get_count(), kThreadTile);
  }

  __device__ AdjointJob(const Products& products, int split_count, unsigned job) {
    const unsigned tile_count = unsigned(ceil_div(products.voxels.get_count(), kThreadTile));
    counter = job % (products.batch_size * tile_count), split = job / (products.batch_size * tile_count);
    item = counter / tile_count, first_voxel = int64_t(counter % tile_count) * kThreadTile;
    first_product = products.get_count() * split / split_count, last_product = products.get_count() * (split + 1) / split_count;
  }

  __device__ int64_t get_image_index(const Products& products, int64_t voxel) const {
    return voxel < products.voxels.get_count() ? item * products.voxels.get_count() + voxel : -1;
  }
};

}  // namespace rfops
