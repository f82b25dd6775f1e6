// Where an adjoint kernel stores its voxels.
#pragma once

#include "common/types.cuh"

namespace rfops {

// Several blocks may each sum a split of the channels for the same voxels. The last to finish adds their
// partial images in a fixed order, which saves a launch.
template <class R>
struct ImageOutput {
  ComplexSpan<R> images, partials;  // (batch_size, N) and (split_count, batch_size, N)
  ComplexSpan<double> totals;       // a running sum over launches, only where there are very many
  Span<unsigned> counters;          // of finished splits; the previous kernel clears them
  int split_count;
  bool accumulates;
  RFOPS_FIELDS(images, partials, totals, counters, split_count, accumulates)

  // The whole block must call this. Negative indices are skipped.
  template <int Count>
  __device__ void store(int64_t counter, int split, const int64_t (&indices)[Count], Complex<R> (&values)[Count]) const {
    if (split_count > 1) {
#pragma unroll
      for (int n = 0; n < Count; ++n)
        if (indices[n] >= 0) partials[split * images.size + indices[n]] = values[n];
      __threadfence();
      __syncthreads();
      if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&counters[counter], 1u) == unsigned(split_count) - 1)) return;
      __threadfence();
#pragma unroll
      for (int n = 0; n < Count; ++n) values[n] = {};
#pragma unroll 4
      for (int other = 0; other < split_count; ++other)
#pragma unroll
        for (int n = 0; n < Count; ++n)
          if (indices[n] >= 0) values[n] += load_bypassing_l1(&partials[other * images.size + indices[n]]);
    }
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      if (indices[n] < 0) continue;
      if (totals.size) {
        Complex<double>& total = totals[indices[n]];
        total = values[n].template as<double>() + (accumulates ? total : Complex<double>{});
        images[indices[n]] = total.template as<R>();
      } else {
        images[indices[n]] = accumulates ? images[indices[n]] + values[n] : values[n];
      }
    }
  }

 private:
  __device__ static Complex<R> load_bypassing_l1(const Complex<R>* address) {
    const auto pair = __ldcg(reinterpret_cast<const std::conditional_t<sizeof(R) == 4, float2, double2>*>(address));
    return {pair.x, pair.y};
  }
};

__device__ inline void clear_counters(const Span<unsigned>& counters) {
  RFOPS_FOR_ELEMENTS(index, counters.size) counters[index] = 0;
}

}  // namespace rfops
