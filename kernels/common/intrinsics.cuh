// The PTX instructions that the kernels use. The host shim of the tests has its own definitions.
#pragma once

#ifndef __CUDACC__
#include <emulated_intrinsics.h>
#else
#include <cuda_fp16.h>

#include <cstdint>

namespace rfops {

__device__ inline char* get_dynamic_shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// A plain load, in which the host shim counts bank conflicts.
template <class T>
__device__ T load_shared(const T* address) {
  return *address;
}

// Every kernel calls this before it touches anything but constant tables, as it may start before the
// previous kernel has ended.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// These return threadIdx.x and blockIdx.x, but keep the compiler from holding what follows from them in
// registers across a long loop.
__device__ inline int reload_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline int reload_block_index() {
  int index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

// Returns (value & mask) | bits in one instruction, which the compiler does not do for two constants.
__device__ inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// Accurate to 20 bits.
__device__ inline double estimate_rsqrt(double value) {
  double result;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(result) : "d"(value));
  return result;
}

// These two are accurate to about one ulp, and have no branch.
__device__ inline float estimate_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ inline float estimate_sqrt(float value) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ inline uint32_t pack_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float2 unpack_halves(uint32_t word) { return __half22float2(reinterpret_cast<const __half2&>(word)); }

// Adds the product of float16 matrices (16 x 16) and (16 x 8), in the fragment layout of mma.m16n8k16.
__device__ inline void multiply_matrices(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

}  // namespace rfops
#endif
