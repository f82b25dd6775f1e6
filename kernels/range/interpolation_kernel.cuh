// How path lengths fall into a range profile.
#pragma once

#include <stdexcept>

#include "common/types.cuh"

namespace rfops {

// Each precision has a narrow and a wide kernel: 4 or 6 taps in single precision, 8 or 12 in double.
template <class R>
constexpr int kNarrowTaps = sizeof(R);
template <class R>
constexpr int kWideTaps = sizeof(R) * 3 / 2;
template <int Taps>
constexpr int kTermCount = Taps <= 6 ? Taps : Taps + 4;

template <class R>
struct InterpolationKernel {
  Constants<R, kWideTaps<R> / 2 * kTermCount<kWideTaps<R>>> coefficients;  // (terms, tap_count / 2)
  double cycles_per_metre, bins_per_metre;
  int bin_count, tap_count, term_count;
  RFOPS_FIELDS(coefficients, cycles_per_metre, bins_per_metre, bin_count, tap_count, term_count)

  bool is_narrow() const {
    if (tap_count == kNarrowTaps<R> && term_count <= kTermCount<kNarrowTaps<R>>) return true;
    if (tap_count == kWideTaps<R> && term_count <= kTermCount<kWideTaps<R>>) return false;
    throw std::invalid_argument("no rfops CUDA kernel was compiled for this tap_count and term_count");
  }

  // Mirrored taps share their even and odd parts.
  template <int Taps>
  __device__ void compute_weights(R offset, R (&weights)[Taps]) const {
    constexpr int kHalf = Taps / 2, kTerms = kTermCount<Taps>;
    const R square = offset * offset;
#pragma unroll
    for (int tap = 0; tap < kHalf; ++tap) {
      R even = coefficients[(kTerms - 2) * kHalf + tap], odd = coefficients[(kTerms - 1) * kHalf + tap];
#pragma unroll
      for (int term = kTerms - 4; term >= 0; term -= 2)
        even = fma(even, square, coefficients[term * kHalf + tap]), odd = fma(odd, square, coefficients[(term + 1) * kHalf + tap]);
      weights[tap] = fma(offset, odd, even), weights[Taps - 1 - tap] = fma(-offset, odd, even);
    }
  }
};

}  // namespace rfops
