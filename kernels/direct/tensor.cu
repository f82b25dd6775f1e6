// The direct method on tensor cores, in single precision. Phasors are made in registers.
//
// Gains are divided by each antenna's bound, which `direct_data` multiplies back in.
#include "direct/fragments.cuh"
#include "direct/products.cuh"

namespace rfops {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize, kSteps = kTensorStage / kFragmentSide;

// An antenna, with its gain scaled to at most `gain_range`.
template <bool HasGain>
struct ScaledAntenna {
  Point position;
  HalfIntegerGain gain;

  __device__ static ScaledAntenna load(const Antennas& antennas, int index, float gain_range) {
    const Antenna& antenna = antennas.table[index];
    if constexpr (!HasGain) return {antenna.position, {}};
    return {antenna.position, create_gain(antenna, gain_range * estimate_reciprocal(float(antennas.gain_bounds[index])))};
  }

  __device__ Complex<float> compute_phasor_at(const Antennas& antennas, Point voxel, double cycles_per_metre) const {
    const Point displacement = voxel - position;
    const double distance = compute_distance(displacement);
    const Complex<float> phasor = compute_fixed_point_phasor(distance, cycles_per_metre);
    return HasGain ? phasor * gain.evaluate(antennas, displacement, distance) : phasor;
  }
};

struct TensorForwardParams : DirectForward<float> {
  Launch<TensorForwardParams> configure() const;
};

// For each stage of voxels, the warps first fill the fragments of both sides, and then each multiplies 16
// transmitters by 32 receivers.
template <bool HasGain>
__global__ void __launch_bounds__(kThreads, 2) tensor_forward_kernel(const __grid_constant__ TensorForwardParams params) {
  __shared__ Fragment fragments[2][kSteps][kFragmentsPerSide][kWarpSize];
  __shared__ Point antenna_positions[2][kTensorSide], positions[kThreads];
  __shared__ HalfIntegerGain gains[2][HasGain ? kTensorSide : 1];
  __shared__ Complex<float> values[kThreads];
  __shared__ float units[kWarps];
  const Products& products = params.products;
  const ForwardJob job(products, params.split_count, kTensorStage);
  const int thread = threadIdx.x, warp = thread / kWarpSize, lane = thread % kWarpSize;
  const int side = warp / kSteps, step = warp % kSteps, first_tx = warp / 2 * 16, first_rx = warp % 2 * 32;
  const int fragment_count = 2 * ceil_div(side ? job.block.rx_count : job.block.tx_count, 16);
  if (thread < 2 * kTensorSide) {
    const int is_rx = thread / kTensorSide, n = thread % kTensorSide;
    const auto antenna = ScaledAntenna<HasGain>::load(products.antennas, (is_rx ? job.block.first_rx : job.block.first_tx) + n, is_rx ? kOperandRange : 1);
    antenna_positions[is_rx][n] = antenna.position;
    if constexpr (HasGain) gains[is_rx][n] = antenna.gain;
  }
  wait_for_previous_kernel();

  Accumulator totals[4] = {};
  for (int64_t first = job.first_voxel; first < job.last_voxel; first += kThreads) {
    const Complex<float> value = first + thread < job.last_voxel ? params.images[job.image + first + thread] : Complex<float>{};
    const float warp_unit = compute_operand_unit(get_largest_part(value));
    positions[thread] = products.voxels.get_position(first + thread);
    values[thread] = value * estimate_reciprocal(warp_unit);
    if (lane == 0) units[warp] = HasGain ? warp_unit / kOperandRange : warp_unit;

    const int stage_count = int(min(int64_t(kWarps), ceil_div(job.last_voxel - first, kTensorStage)));
    for (int stage = 0; stage < stage_count; ++stage) {
      __syncthreads();
      const int voxel = stage * kTensorStage + step * kFragmentSide + lane % 4;
      const Point own_positions[2] = {positions[voxel], positions[voxel + 4]};
      const Complex<float> own_values[2] = {values[voxel], values[voxel + 4]};
      const float unit = units[stage];
      const auto fill_fragments = [&](auto transform) {
        for (int pair = 0; pair < fragment_count; pair += 2)
#pragma unroll
          for (int n = pair; n < pair + 2; ++n) {
            const int row = n * kFragmentSide + lane / 4;
            const ScaledAntenna<HasGain> antenna{antenna_positions[side][row], HasGain ? gains[side][row] : HalfIntegerGain{}};
            Fragment fragment;
#pragma unroll
            for (int term = 0; term < 2; ++term)
              fragment.set(term, transform(antenna.compute_phasor_at(products.antennas, own_positions[term], job.cycles_per_metre), term));
            fragments[side][step][n][lane] = fragment;
          }
      };
      if (side)
        fill_fragments([](Complex<float> phasor, int) { return phasor; });
      else
        fill_fragments([&](Complex<float> phasor, int term) { return phasor * own_values[term]; });
      __syncthreads();

      if (first_tx >= job.block.tx_count || first_rx >= job.block.rx_count) continue;
      Accumulator sums[4] = {};
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        const Fragment top = fragments[0][k][first_tx / 8][lane], bottom = fragments[0][k][first_tx / 8 + 1][lane];
        const LeftOperand left(top, bottom);
#pragma unroll
        for (int n = 0; n < 4; n += 2) {
          if (first_rx + 8 * n >= job.block.rx_count) break;
          const Fragment right[2] = {fragments[1][k][first_rx / 8 + n][lane], fragments[1][k][first_rx / 8 + n + 1][lane]};
          left.accumulate(sums + n, right);
        }
      }
#pragma unroll
      for (int n = 0; n < 32; ++n) totals[n / 8].parts[n / 4 % 2][n % 4] += sums[n / 8].parts[n / 4 % 2][n % 4] * unit;
    }
  }
  if (first_tx >= job.block.tx_count || first_rx >= job.block.rx_count) return;
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    const int tx = first_tx + lane / 4 + n / 2 % 2 * 8, rx = first_rx + n / 4 * 8 + lane % 4 * 2 + n % 2;
    params.partials[(int64_t(blockIdx.x) * kTensorSide + tx) * kTensorSide + rx] = totals[n / 4].get(n % 4);
  }
}

Launch<TensorForwardParams> TensorForwardParams::configure() const {
  return {products.antennas.has_gain() ? tensor_forward_kernel<true> : tensor_forward_kernel<false>, get_job_count(), kThreads};
}

struct TensorAdjointParams {
  Products products;
  Span<const Fragment> operands;  // (batch_size, products, receiver fragments, transmitter fragments, lanes)
  Span<const float> units;        // (batch_size, products, transmitters)
  ImageOutput<float> output;
  RFOPS_FIELDS(products, operands, units, output)

  Launch<TensorAdjointParams> configure() const;
};

// A warp multiplies the receiver phasors of 16 voxels by the data, and contracts that with the transmitters'.
template <bool HasGain>
__global__ void __launch_bounds__(kThreads, HasGain ? 1 : 2) tensor_adjoint_kernel(const __grid_constant__ TensorAdjointParams params) {
  static_assert(kWarps * 16 == kThreadTile);
  const Products& products = params.products;
  const AdjointJob job(products, params.output.split_count, blockIdx.x);
  __shared__ Point positions[kThreadTile];  // the registers are full of accumulators
  __shared__ Complex<float> totals[2][kThreads];
  if (threadIdx.x < kThreadTile) positions[threadIdx.x] = products.voxels.get_position(job.first_voxel + threadIdx.x);
  totals[0][threadIdx.x] = totals[1][threadIdx.x] = {};
  const auto get_voxel = [](unsigned thread, int n) { return thread / kWarpSize * 16 + thread / 4 % 8 + 8 * n; };
  __syncthreads();
  wait_for_previous_kernel();

  for (int product = job.first_product; product < job.last_product; ++product) {
    const AntennaBlock block = products.get_block(product);
    const double cycles_per_metre = products.get_cycles_per_metre(product);
    const unsigned matrix = job.item * products.get_count() + product;
    const unsigned lane = unsigned(reload_thread_index()) % kWarpSize;
    Accumulator sums[kFragmentsPerSide] = {};
#pragma unroll 1
    for (int step = 0; step * kFragmentSide < block.rx_count; ++step) {
      const unsigned thread = reload_thread_index();
      Fragment phasors[2];
#pragma unroll
      for (int term = 0; term < 2; ++term) {
        const auto rx = ScaledAntenna<HasGain>::load(products.antennas, block.first_rx + step * kFragmentSide + lane % 4 + 4 * term, kOperandRange);
#pragma unroll
        for (int n = 0; n < 2; ++n) phasors[n].set(term, rx.compute_phasor_at(products.antennas, positions[get_voxel(thread, n)], cycles_per_metre));
      }
      const LeftOperand left(phasors[0], phasors[1]);
      const unsigned first = (matrix * kFragmentsPerSide + step) * kFragmentsPerSide * kWarpSize + lane;
#pragma unroll
      for (int n = 0; n < kFragmentsPerSide; n += 2) {
        if (n * kFragmentSide >= block.tx_count) break;
        const Fragment right[2] = {params.operands[first + n * kWarpSize], params.operands[first + (n + 1) * kWarpSize]};
        left.accumulate(sums + n, right);
      }
    }

    const unsigned thread = reload_thread_index();
    const Point own_positions[2] = {positions[get_voxel(thread, 0)], positions[get_voxel(thread, 1)]};
    Complex<float> terms[2] = {};
#pragma unroll
    for (int pair = 0; pair < kFragmentsPerSide; pair += 2) {
      if (pair * kFragmentSide >= block.tx_count) break;
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        const int fragment = pair + column / 2, row = fragment * kFragmentSide + lane % 4 * 2 + column % 2;
        const auto tx = ScaledAntenna<HasGain>::load(products.antennas, block.first_tx + row, 1 / kOperandRange);
        const float unit = params.units[matrix * kTensorSide + row];
#pragma unroll
        for (int n = 0; n < 2; ++n)
          terms[n].add_product(sums[fragment].get(2 * n + column % 2) * tx.compute_phasor_at(products.antennas, own_positions[n], cycles_per_metre), unit);
      }
    }
    totals[0][threadIdx.x] += terms[0], totals[1][threadIdx.x] += terms[1];
  }

  __syncwarp();
  const unsigned thread = reload_thread_index(), voxel = get_voxel(thread, thread % 2);
  const AdjointJob reloaded_job(products, params.output.split_count, reload_block_index());
  const int64_t indices[1] = {thread % 4 < 2 ? reloaded_job.get_image_index(products, reloaded_job.first_voxel + voxel) : -1};
  const Complex<float>* terms = &totals[thread % 2][thread / 4 * 4];
  Complex<float> values[1] = {(terms[0] + terms[1]) + (terms[2] + terms[3])};
  params.output.store(reloaded_job.counter, reloaded_job.split, indices, values);
}

Launch<TensorAdjointParams> TensorAdjointParams::configure() const {
  return {products.antennas.has_gain() ? tensor_adjoint_kernel<true> : tensor_adjoint_kernel<false>,
          output.split_count * AdjointJob::get_count_per_split(products), kThreads};
}

RFOPS_REGISTER_KERNEL(tensor_forward, TensorForwardParams, TensorForwardParams);
RFOPS_REGISTER_KERNEL(tensor_adjoint, TensorAdjointParams, TensorAdjointParams);

}  // namespace
}  // namespace rfops
