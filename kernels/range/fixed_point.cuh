// Profile sums as 64-bit integers, whose value does not depend on the order of the atomic additions.
//
// An item's unit is set by the l1 norm of its image, so that no sum can overflow. A NaN or an infinity in the
// image makes the unit, and so every result of that item alone, NaN.
#pragma once

#include "common/reduce.cuh"

namespace rfops {

struct alignas(16) FixedPointComplex {
  unsigned long long parts[2];
};

struct FixedPointSums {
  Span<FixedPointComplex> values;  // (batch_size, channels, bins)
  Span<double> partial_norms;      // (batch_size, partial_count)
  int partial_count;
  RFOPS_FIELDS(values, partial_norms, partial_count)

  // Returns the unit for a channel whose gain is at most one. A whole warp must call it.
  __device__ double compute_unit(int64_t item) const {
    double norm = 0;
    for (int n = threadIdx.x % kWarpSize; n < partial_count; n += kWarpSize) norm += partial_norms[item * partial_count + n];
    norm = reduce_warp(norm);
    return norm * 0x1p-61 + 0 * norm;
  }
};

__device__ inline double compute_l1_norm(Complex<float> value) { return double(fabsf(value.re)) + double(fabsf(value.im)); }

}  // namespace rfops
