// Complex matrix products on tensor cores, to about 21 bits.
//
// One 32-bit word holds a complex number as two float16 values, so an mma contracts eight complex terms. Each
// operand is the sum of a high and a low word, and the product of the two low words is dropped.
#pragma once

#include "common/reduce.cuh"

namespace rfops {

constexpr int kFragmentSide = 8, kFragmentsPerSide = kTensorSide / kFragmentSide;
constexpr float kOperandRange = 0x1p14f;  // operands are scaled to this, which keeps their low words normal

// An 8 x 8 complex matrix: lane 4 g + t holds the terms t and t + 4 of the contraction, for row or column g.
struct alignas(16) Fragment {
  uint32_t high[2], low[2];

  __device__ void set(int term, Complex<float> value) {
    high[term] = pack_halves(value.re, value.im);
    const float2 rounded = unpack_halves(high[term]);
    low[term] = pack_halves(value.re - rounded.x, value.im - rounded.y);
  }
};

// Returns the power of two by which to divide a warp's values, so that each part is under kOperandRange.
__device__ inline float compute_operand_unit(float magnitude) {
  const int exponent = reduce_warp<Maximum>(__float_as_int(magnitude) >> 23 & 255);
  return __int_as_float(max(exponent - 13, 1) << 23);
}

__device__ inline float get_largest_part(Complex<float> value) { return fmaxf(fabsf(value.re), fabsf(value.im)); }

// A 16 x 8 complex result: lane 4 g + t holds row g + 8 (n / 2) and column 2 t + n % 2 in element n.
struct Accumulator {
  float parts[2][4];

  __device__ Complex<float> get(int n) const { return {parts[0][n], parts[1][n]}; }
};

// The 16 rows of a left operand, as (re, -im) for the real part of a product and (im, re) for the imaginary.
struct LeftOperand {
  uint32_t high[2][4], low[2][4];

  __device__ LeftOperand(const Fragment& top, const Fragment& bottom) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const uint32_t high_word = (n % 2 ? bottom : top).high[n / 2], low_word = (n % 2 ? bottom : top).low[n / 2];
      high[0][n] = high_word ^ 0x80000000u, high[1][n] = high_word << 16 | high_word >> 16;
      low[0][n] = low_word ^ 0x80000000u, low[1][n] = low_word << 16 | low_word >> 16;
    }
  }

  // Tensor cores truncate as they add, so an accumulator may take at most eight calls.
  template <int Count>
  __device__ void accumulate(Accumulator* sums, const Fragment (&right)[Count]) const {
#pragma unroll
    for (int pass = 0; pass < 3; ++pass)
#pragma unroll
      for (int n = 0; n < 2 * Count; ++n) {
        const uint32_t(&words)[2] = pass == 1 ? right[n / 2].low : right[n / 2].high;
        multiply_matrices(sums[n / 2].parts[n % 2], (pass == 0 ? low : high)[n % 2], words[0], words[1]);
      }
  }
};

}  // namespace rfops
