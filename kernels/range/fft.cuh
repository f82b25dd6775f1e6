// An in-place FFT of a power-of-two length, by one thread block.
//
// The forward transform leaves bit-reversed order and the inverse takes it, so neither permutes.
#pragma once

#include "common/types.cuh"

namespace rfops {

template <class R>
struct BlockFft {
  Complex<R>* memory;
  const Complex<R>* twiddles;  // element L / 2 + j is exp(-2 pi i j / L), for each power of two L
  int bit_count;

  // Spreads every power-of-two stride over the banks. It is linear in the index's bits.
  __device__ static unsigned swizzle(unsigned index) { return index ^ ((index >> 4 ^ index >> 8 ^ index >> 12) & 15); }
  __device__ Complex<R>& operator[](unsigned index) const { return memory[swizzle(index)]; }
  __device__ Complex<R>& get_reversed(unsigned index) const { return (*this)[__brev(index) >> (32 - bit_count)]; }

  // Both begin and end with a barrier.
  __device__ void run_forward() const {
    int stride_bits = bit_count / 3 * 3;
    __syncthreads();
    run_remainder_pass<false>(stride_bits);
    while (stride_bits) run_pass<false, 3>(stride_bits -= 3);
  }

  __device__ void run_inverse() const {
    int stride_bits = 0;
    __syncthreads();
    for (; stride_bits + 3 <= bit_count; stride_bits += 3) run_pass<true, 3>(stride_bits);
    run_remainder_pass<true>(stride_bits);
  }

 private:
  // Multiplies by exp(-+ 2 pi i eighths / 8), for a compile-time count under 4.
  template <bool IsInverse>
  __device__ static Complex<R> rotate(Complex<R> value, int eighths) {
    const auto rotate_quarter = [](Complex<R> v) { return IsInverse ? Complex<R>{-v.im, v.re} : Complex<R>{v.im, -v.re}; };
    if (eighths & 2) value = rotate_quarter(value);
    return eighths & 1 ? (value + rotate_quarter(value)) * R(0.7071067811865475244) : value;
  }

  template <bool IsInverse, int Bits>
  __device__ static void run_butterflies(Complex<R> (&values)[1 << Bits]) {
#pragma unroll
    for (int level = 0; level < Bits; ++level) {
      const int distance = 1 << (IsInverse ? level : Bits - 1 - level);
#pragma unroll
      for (int n = 0; n < 1 << Bits; ++n) {
        if (n & distance) continue;
        const int eighths = n % distance * 4 / distance;
        const Complex<R> a = values[n], b = IsInverse ? rotate<true>(values[n + distance], eighths) : values[n + distance];
        values[n] = a + b, values[n + distance] = IsInverse ? a - b : rotate<false>(a - b, eighths);
      }
    }
  }

  // Bit b of an output's position selects the twiddle of the transform of length 2^(b + 1) strides.
  template <bool IsInverse, int Bits>
  __device__ void apply_twiddles(Complex<R> (&values)[1 << Bits], unsigned stride, unsigned offset) const {
    Complex<R> factors[1 << Bits];
#pragma unroll
    for (int bit = 0; bit < Bits; ++bit) {
      const Complex<R> twiddle = twiddles[(stride << bit) + offset];
      factors[1 << bit] = IsInverse ? twiddle.conj() : twiddle;
#pragma unroll
      for (int n = 1; n < 1 << bit; ++n) factors[(1 << bit) + n] = factors[1 << bit] * factors[n];
    }
#pragma unroll
    for (int n = 1; n < 1 << Bits; ++n) values[n] = values[n] * factors[n];
  }

  template <bool IsInverse, int Bits>
  __device__ void run_pass(int stride_bits) const {
    const unsigned stride = 1u << stride_bits;
    for (unsigned job = threadIdx.x; job < 1u << (bit_count - Bits); job += blockDim.x) {
      const unsigned offset = job & (stride - 1), first = swizzle(((job - offset) << Bits) + offset);
      Complex<R> values[1 << Bits];
#pragma unroll
      for (int n = 0; n < 1 << Bits; ++n) values[n] = memory[first ^ swizzle(n * stride)];
      if (IsInverse && stride_bits) apply_twiddles<true, Bits>(values, stride, offset);
      run_butterflies<IsInverse, Bits>(values);
      if (!IsInverse && stride_bits) apply_twiddles<false, Bits>(values, stride, offset);
#pragma unroll
      for (int n = 0; n < 1 << Bits; ++n) memory[first ^ swizzle(n * stride)] = values[n];
    }
    __syncthreads();
  }

  template <bool IsInverse>
  __device__ void run_remainder_pass(int stride_bits) const {
    if (bit_count - stride_bits == 1) run_pass<IsInverse, 1>(stride_bits);
    if (bit_count - stride_bits == 2) run_pass<IsInverse, 2>(stride_bits);
  }
};

}  // namespace rfops
