// Moves the direct method's products to and from the data, with a warp for each transmitter of a product.
//
// The forward sums its splits into the data, the adjoint packs the data as its kernel's operands, and the
// normal operator goes from splits to operands.
#include "common/data_view.cuh"
#include "direct/fragments.cuh"
#include "direct/products.cuh"

namespace rfops {
namespace {

constexpr int kThreads = 128;

template <class R>
struct DirectDataParams {
  Products products;
  DataView<R> data;
  Span<const int> channels;  // (blocks, side, side), -1 for none
  Span<const int> frequency_indices;
  ComplexSpan<R> partials, operands;
  Span<float> units;  // with tensor cores, whose operands are fragments
  Span<unsigned> counters;
  RFOPS_FIELDS(products, data, channels, frequency_indices, partials, operands, units, counters)

  Launch<DirectDataParams> configure() const;
  __host__ __device__ int64_t get_row_count() const { return int64_t(products.batch_size) * products.get_count() * products.side; }
};

template <class R>
__global__ void __launch_bounds__(kThreads) direct_data_kernel(const __grid_constant__ DirectDataParams<R> params) {
  const Products& products = params.products;
  const DataView<R>& data = params.data;
  const int side = products.side, lane = threadIdx.x % kWarpSize;
  const unsigned row = unsigned(get_global_thread_index() / kWarpSize), tx = row % side, matrix = row / side;
  const unsigned product = matrix % products.get_count(), item = matrix / products.get_count();
  const AntennaBlock block = products.get_block(product);
  const int frequency = params.frequency_indices[product % products.get_frequency_count()];
  const bool is_tensor = side == kTensorSide;
  int columns[2], channels[2];
#pragma unroll
  for (int term = 0; term < 2; ++term) {
    columns[term] = lane / 4 * kFragmentSide + lane % 4 + 4 * term;
    const int64_t cell = (int64_t(product / products.get_frequency_count()) * side + tx) * side + columns[term];
    channels[term] = columns[term] < side ? params.channels[cell] : -1;
  }
  wait_for_previous_kernel();
  clear_counters(params.counters);
  if (int(tx) >= 16 * ceil_div(block.tx_count, 16)) return;

  Complex<double> sums[2] = {};
  if (data.mode != kAdjoint) {
#pragma unroll 8
    for (int64_t first = int64_t(row) * side; first < params.partials.size; first += params.get_row_count() * side)
#pragma unroll
      for (int term = 0; term < 2; ++term)
        if (channels[term] >= 0) sums[term] += params.partials[first + columns[term]].template as<double>();
  }

  Complex<R> values[2] = {};
#pragma unroll
  for (int term = 0; term < 2; ++term) {
    if (channels[term] < 0) continue;
    const Span<const double>& bounds = products.antennas.gain_bounds;
    const double gain_bound = is_tensor ? bounds[block.first_tx + tx] * bounds[block.first_rx + columns[term]] : 1;
    const DataChannel channel = data.channels[channels[term]];
    const double reference_path = data.reference_paths[channels[term]];
    Complex<R> value = (sums[term] * gain_bound).template as<R>();
    if (data.mode == kNormal) {  // reference paths cancel
      value = value * data.get_squared_weight(item, channel, frequency);
    } else {
      if (data.mode == kAdjoint) value = data.load(item, channel, frequency);
      const double cycles = compute_fraction(products.get_cycles_per_metre(product), reference_path);
      if (reference_path != 0) value = value * compute_phasor(R(data.mode == kForward ? cycles : -cycles));
      if (data.mode == kForward) data.store(item, channel, frequency, value);
    }
    values[term] = value * R(gain_bound);
  }
  if (data.mode == kForward) return;

  if constexpr (sizeof(R) == 4) {
    if (is_tensor) {
      const float unit = compute_operand_unit(fmaxf(get_largest_part(values[0]), get_largest_part(values[1])));
      Fragment fragment;
#pragma unroll
      for (int term = 0; term < 2; ++term) fragment.set(term, values[term] * estimate_reciprocal(unit));
      const int64_t index = ((int64_t(matrix) * kFragmentsPerSide + lane / 4) * kTensorSide + tx) * 4 + lane % 4;
      reinterpret_cast<Fragment&>(params.operands[2 * index]) = fragment;
      if (lane == 0) params.units[row] = unit;
      return;
    }
  }
#pragma unroll
  for (int term = 0; term < 2; ++term)
    if (columns[term] < side) params.operands[int64_t(row) * side + columns[term]] = values[term];
}

template <class R>
Launch<DirectDataParams<R>> DirectDataParams<R>::configure() const {
  return {direct_data_kernel<R>, get_row_count() / (kThreads / kWarpSize), kThreads};
}

RFOPS_REGISTER_KERNEL(direct_data, DirectDataParams<float>, DirectDataParams<double>);

}  // namespace
}  // namespace rfops
