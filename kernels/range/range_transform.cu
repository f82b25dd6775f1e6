// The range stage in one kernel: profiles to data, data to profiles, or profiles to filtered profiles.
//
// A thread block takes one row, which is one item's channel. Its padded FFT is in shared memory, or in a
// global buffer if it does not fit there.
#include "common/data_view.cuh"
#include "common/image_output.cuh"
#include "common/launch.cuh"
#include "common/propagation.cuh"
#include "range/fft.cuh"
#include "range/fixed_point.cuh"

namespace rfops {
namespace {

constexpr int kMaxThreads = 512;

template <class R>
constexpr int kMaxTaps = sizeof(R) == 4 ? 9 : 17;

// The band's frequencies, sorted by their first tap in the spectrum. A group has the same first tap.
template <class R>
struct Frequencies {
  Span<const int> data_indices, first_taps, group_starts;
  Span<const R> weights;  // (tap_count, frequencies)
  Span<const double> baseband_cycles_per_metre, cycles_per_metre;
  int tap_count, lanes_per_group;
  RFOPS_FIELDS(data_indices, first_taps, group_starts, weights, baseband_cycles_per_metre, cycles_per_metre, tap_count,
               lanes_per_group)
};

template <class R>
struct RangeTransformParams {
  DataView<R> data;
  Frequencies<R> frequencies;
  Span<const double> origins;           // the path length at each channel's middle bin
  Span<const double> gain_bounds;       // of each channel, with `fixed_point_sums`
  Span<const R> deconvolution_factors;  // (bin_count)
  Span<const R> toeplitz_spectrum;      // bit-reversed; empty unless the weights are constant over frequency
  Span<const Complex<R>> twiddles;
  FixedPointSums fixed_point_sums;      // from `window_spread`, or else
  ComplexSpan<double> partial_sums;     // (splits, rows, bin_count) from `spread`
  ComplexSpan<R> profiles;              // (rows, bin_count)
  ComplexSpan<R> samples, spectra;      // scratch: (rows, frequencies) and (rows, FFT length), or empty
  Span<unsigned> counters;
  int row_count, bin_count, fft_bits, thread_count;
  RFOPS_FIELDS(data, frequencies, origins, gain_bounds, deconvolution_factors, toeplitz_spectrum, twiddles, fixed_point_sums,
               partial_sums, profiles, samples, spectra, counters, row_count, bin_count, fft_bits, thread_count)

  Launch<RangeTransformParams> configure() const;
};

template <class R>
struct Row {
  const RangeTransformParams<R>& params;
  BlockFft<R> fft;
  int64_t index, item;
  int channel;
  DataChannel data_channel;
  double origin, reference_path;

  __device__ int get_length() const { return 1 << params.fft_bits; }
  __device__ int get_frequency_count() const { return int(params.frequencies.first_taps.size); }
  __device__ Complex<R>& get_bin(int bin) const { return fft[(bin - params.bin_count / 2) & (get_length() - 1)]; }

  // Moves the profile from the transform's origin to its true path length.
  __device__ Complex<R> compute_phase_shift(int k) const {
    double cycles = compute_fraction(params.frequencies.baseband_cycles_per_metre[k], origin);
    if (reference_path != 0) cycles = compute_fraction(cycles - compute_fraction(params.frequencies.cycles_per_metre[k], reference_path), 1);
    return compute_phasor(R(cycles));
  }

  __device__ void load_profile(bool deconvolves) const {
    const FixedPointSums& sums = params.fixed_point_sums;
    const int64_t first = index * params.bin_count, split_size = int64_t(params.row_count) * params.bin_count;
    const auto store = [&](int bin, Complex<double> sum) {
      get_bin(bin) = sum.as<R>() * (deconvolves ? params.deconvolution_factors[bin] : 1);
    };
    if (sums.values.size) {
      const double unit = sums.compute_unit(item) * params.gain_bounds[channel];
#pragma unroll 4
      for (int bin = threadIdx.x; bin < params.bin_count; bin += blockDim.x) {
        const FixedPointComplex sum = sums.values[first + bin];
        store(bin, Complex<double>{double(int64_t(sum.parts[0])), double(int64_t(sum.parts[1]))} * unit);
      }
    } else {
      for (int bin = threadIdx.x; bin < params.bin_count; bin += blockDim.x) {
        Complex<double> sum{};
#pragma unroll 4
        for (int64_t element = first + bin; element < params.partial_sums.size; element += split_size) sum += params.partial_sums[element];
        store(bin, sum);
      }
    }
    for (int bin = params.bin_count + threadIdx.x; bin < get_length(); bin += blockDim.x) get_bin(bin) = {};
  }

  __device__ void store_profile(bool deconvolves) const {
    for (int bin = threadIdx.x; bin < params.bin_count; bin += blockDim.x)
      params.profiles[index * params.bin_count + bin] = get_bin(bin) * (deconvolves ? params.deconvolution_factors[bin] : 1);
  }

  __device__ void filter_spectrum() const {
    const R weight = params.data.get_squared_weight(item, data_channel, 0);
    for (int n = threadIdx.x; n < get_length(); n += blockDim.x) fft[n] = fft[n] * (weight * params.toeplitz_spectrum[n]);
  }

  // In the normal operator the two phase shifts cancel.
  __device__ void interpolate_spectrum() const {
    const Frequencies<R>& frequencies = params.frequencies;
    for (int k = threadIdx.x; k < get_frequency_count(); k += blockDim.x) {
      const int first_tap = frequencies.first_taps[k], frequency = frequencies.data_indices[k];
      Complex<R> sum{};
#pragma unroll
      for (int tap = 0; tap < kMaxTaps<R>; ++tap)
        if (tap < frequencies.tap_count) sum.add_product(fft.get_reversed(first_tap + tap), frequencies.weights[tap * get_frequency_count() + k]);
      if (params.data.mode == kForward)
        params.data.store(item, data_channel, frequency, sum * compute_phase_shift(k).conj());
      else
        params.samples[index * get_frequency_count() + k] = sum * params.data.get_squared_weight(item, data_channel, frequency);
    }
  }

  // A few lanes sum each group's frequencies for every tap. For one tap, no two groups reach the same element.
  __device__ void spread_to_spectrum() const {
    const Frequencies<R>& frequencies = params.frequencies;
    const int width = frequencies.lanes_per_group, width_bits = __ffs(width) - 1, lane = threadIdx.x & (width - 1);
    const int group_count = int(frequencies.group_starts.size) - 1;
    for (int n = threadIdx.x; n < get_length(); n += blockDim.x) fft.memory[n] = {};
    for (int first_group = 0; first_group < group_count; first_group += blockDim.x >> width_bits) {
      const int group = first_group + (threadIdx.x >> width_bits);
      const int first = frequencies.group_starts[min(group, group_count)], last = frequencies.group_starts[min(group + 1, group_count)];
      const int first_tap = first < last && lane == 0 ? frequencies.first_taps[first] : -1;
      Complex<R> sums[kMaxTaps<R>] = {};
      for (int k = first + lane; k < last; k += width) {
        const Complex<R> value = params.data.mode == kAdjoint
                                     ? params.data.load(item, data_channel, frequencies.data_indices[k]) * compute_phase_shift(k)
                                     : params.samples[index * get_frequency_count() + k];
#pragma unroll
        for (int tap = 0; tap < kMaxTaps<R>; ++tap)
          if (tap < frequencies.tap_count) sums[tap].add_product(value, frequencies.weights[tap * get_frequency_count() + k]);
      }
#pragma unroll
      for (int tap = 0; tap < kMaxTaps<R>; ++tap) {
        if (tap >= frequencies.tap_count) break;
        const Complex<R> sum{reduce_warp(sums[tap].re, width), reduce_warp(sums[tap].im, width)};
        __syncthreads();
        if (first_tap >= 0) fft.get_reversed(first_tap + tap) += sum;
      }
    }
  }
};

template <class R, bool IsShared>
__global__ void __launch_bounds__(kMaxThreads, sizeof(R) == 4 && IsShared ? 2 : 1) range_transform_kernel(const __grid_constant__ RangeTransformParams<R> params) {
  const unsigned channel_count = unsigned(params.origins.size), channel = blockIdx.x % channel_count;
  Complex<R>* memory = IsShared ? reinterpret_cast<Complex<R>*>(get_dynamic_shared_memory()) : &params.spectra[int64_t(blockIdx.x) << params.fft_bits];
  const Row<R> row{params, {memory, params.twiddles.data, params.fft_bits}, blockIdx.x, blockIdx.x / channel_count, int(channel),
                   params.data.channels[channel], params.origins[channel], params.data.reference_paths[channel]};
  const bool is_toeplitz = params.toeplitz_spectrum.size;
  wait_for_previous_kernel();
  clear_counters(params.counters);

  if (params.data.mode != kAdjoint) {
    row.load_profile(!is_toeplitz);
    row.fft.run_forward();
    if (is_toeplitz)
      row.filter_spectrum();
    else
      row.interpolate_spectrum();
    if (params.data.mode == kForward) return;
  }
  if (!is_toeplitz) {
    __syncthreads();
    row.spread_to_spectrum();
  }
  row.fft.run_inverse();
  row.store_profile(!is_toeplitz);
}

template <class R>
Launch<RangeTransformParams<R>> RangeTransformParams<R>::configure() const {
  if (frequencies.tap_count > kMaxTaps<R>) throw std::invalid_argument("no rfops CUDA kernel was compiled for this tap_count");
  if (spectra.size) return {range_transform_kernel<R, false>, row_count, thread_count};
  return {range_transform_kernel<R, true>, row_count, thread_count, int64_t(sizeof(Complex<R>)) << fft_bits};
}

RFOPS_REGISTER_KERNEL(range_transform, RangeTransformParams<float>, RangeTransformParams<double>);

}  // namespace
}  // namespace rfops
