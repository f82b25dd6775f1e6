// Reductions in a fixed order. Every thread that takes part gets the result.
#pragma once

#include "common/types.cuh"

namespace rfops {

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Maximum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Reduces over each aligned group of `width` lanes.
template <class Operation = Sum, class T>
__device__ T reduce_warp(T value, int width = kWarpSize) {
  for (int distance = width / 2; distance; distance /= 2)
    value = Operation{}(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

// For blocks of at most 512 threads, with zero as the identity. A kernel may call this once.
template <class Operation = Sum, int Count>
__device__ void reduce_block(double (&values)[Count]) {
  __shared__ double warp_results[Count][16];
#pragma unroll
  for (int n = 0; n < Count; ++n) {
    const double result = reduce_warp<Operation>(values[n]);
    if (threadIdx.x % kWarpSize == 0) warp_results[n][threadIdx.x / kWarpSize] = result;
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < Count; ++n) {
    const unsigned warp = threadIdx.x % 16;
    values[n] = reduce_warp<Operation>(warp < blockDim.x / kWarpSize ? warp_results[n][warp] : 0, 16);
  }
}

}  // namespace rfops
