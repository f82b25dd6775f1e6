// The fast voxel stage, forward: images to profiles through windows in shared memory.
//
// Terms are added as 32-bit integers, for which shared memory has native atomics, in a unit set by the tile's
// l1 norm. Each window then goes into the profile's 64-bit sums.
#include "range/fixed_point.cuh"
#include "range/window.cuh"

namespace rfops {
namespace {

constexpr int kPrepareThreads = 256;

struct PrepareSumsParams {
  ComplexSpan<float> images;
  FixedPointSums sums;
  int64_t voxel_count;
  RFOPS_FIELDS(images, sums, voxel_count)

  Launch<PrepareSumsParams> configure() const;
};

// Clears the sums, and takes the partial norms that give their unit.
__global__ void __launch_bounds__(kPrepareThreads) prepare_sums_kernel(PrepareSumsParams params) {
  const FixedPointSums& sums = params.sums;
  wait_for_previous_kernel();
  RFOPS_FOR_ELEMENTS(index, sums.values.size) sums.values[index] = {};
  if (blockIdx.x >= sums.partial_norms.size) return;
  const int64_t image = blockIdx.x / sums.partial_count * params.voxel_count;
  double norm[1] = {};
#pragma unroll 4
  for (int64_t voxel = blockIdx.x % sums.partial_count * kPrepareThreads + threadIdx.x; voxel < params.voxel_count;
       voxel += sums.partial_count * kPrepareThreads)
    norm[0] += compute_l1_norm(params.images[image + voxel]);
  reduce_block(norm);
  if (threadIdx.x == 0) sums.partial_norms[blockIdx.x] = norm[0];
}

Launch<PrepareSumsParams> PrepareSumsParams::configure() const {
  return {prepare_sums_kernel, std::max(sums.partial_norms.size, ceil_div(sums.values.size, 8 * kPrepareThreads)), kPrepareThreads};
}

struct WindowSpreadParams {
  Windows windows;
  ComplexSpan<float> images;
  FixedPointSums sums;
  double max_factor;  // bounds a tap's weight times a channel's gain over that at the tile's centre
  RFOPS_FIELDS(windows, images, sums, max_factor)

  Launch<WindowSpreadParams> configure() const;
};

template <ChannelLayout Layout, int Taps, bool HasGain>
__global__ void __launch_bounds__(kWindowMaxThreads) window_spread_kernel(const __grid_constant__ WindowSpreadParams params) {
  __shared__ ChannelBlock<Layout, HasGain> blocks[2];
  char* const rows = get_dynamic_shared_memory();
  const Windows& windows = params.windows;
  const WindowJob job(windows);
  const unsigned thread = threadIdx.x;

  Point positions[kWindowThreadVoxels];
  int64_t indices[kWindowThreadVoxels];
#pragma unroll
  for (int n = 0; n < kWindowThreadVoxels; ++n) {
    const Voxel voxel = windows.tiles.get_voxel(job.tile, n * blockDim.x + thread);
    positions[n] = voxel.position, indices[n] = voxel.index;
  }
  blocks[job.first_block % 2].template load<true>(windows, job.tile, job.first_block);
  for (int word = thread; word < windows.max_group_count * windows.length * (kRowBytes / 16); word += blockDim.x)
    reinterpret_cast<float4*>(rows)[word] = {};
  wait_for_previous_kernel();

  Complex<float> values[kWindowThreadVoxels];
  double norm[1] = {};
#pragma unroll
  for (int n = 0; n < kWindowThreadVoxels; ++n) {
    values[n] = indices[n] < 0 ? Complex<float>{} : params.images[job.item * windows.tiles.voxels.get_count() + indices[n]];
    norm[0] += compute_l1_norm(values[n]);
  }
  const double profile_unit = params.sums.compute_unit(job.item);
  reduce_block(norm);
  if (!(norm[0] > 0 && profile_unit > 0)) return;
  const float unit_ratio = float(norm[0] * params.max_factor * 0x1p-31 / profile_unit);
  if (unit_ratio < 0x1p-40f) return;  // every sum would round to zero
  const double scale = 1 / (unit_ratio * profile_unit);
  // The upper half of a warp swaps real and imaginary parts, which conjugates its phasors, so that the warp
  // covers all 32 banks.
  const bool is_swapped = thread % kWarpSize >= kWindowColumns;
#pragma unroll
  for (int n = 0; n < kWindowThreadVoxels; ++n) {
    const Complex<float> value = (values[n].as<double>() * scale).as<float>();
    values[n] = is_swapped ? Complex<float>{value.im, value.re} : value;
  }

  const auto add_transmitter = [&](int voxel, Complex<float> tx, auto visit_receivers) {
    const Complex<float> term = values[voxel] * tx;
    visit_receivers([&](Complex<float> rx, unsigned offset, const float (&weights)[Taps]) {
      const Complex<float> value = Layout == kMonostatic ? term : term * rx;
      int *first = reinterpret_cast<int*>(rows + offset), *second = reinterpret_cast<int*>(rows + (offset ^ 4));
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        atomicAdd(first + tap * (kRowBytes / 4), __float2int_rn(value.re * weights[tap]));
        atomicAdd(second + tap * (kRowBytes / 4), __float2int_rn(value.im * weights[tap]));
      }
    });
  };

  for (int index = job.first_block; index < job.last_block; ++index) {
    const auto& block = blocks[index % 2];
    block.template visit_channels<Taps>(windows, positions, is_swapped ? 1 : -1, thread % kWindowColumns * 8 + is_swapped * 4, add_transmitter);
    __syncthreads();
    if (index + 1 < job.last_block) blocks[(index + 1) % 2].template load<true>(windows, job.tile, index + 1);

    // Four lanes cover two bins of one channel, which is one 32-byte sector of the profile.
    const unsigned lane = unsigned(reload_thread_index()) % kWarpSize, warp = unsigned(reload_thread_index()) / kWarpSize;
    for (int group = 0; group < block.group_count; ++group) {
      const int column = group * kWindowColumns + warp % 2 * 8 + lane / 4;
      const WindowExtent extent = block.get_extent(windows, job.item, column);
      float ratio = unit_ratio;
      if constexpr (HasGain) ratio *= block.relative_gains[block.get_tx(column)] * block.relative_gains[block.get_rx(column)];
      int* words = reinterpret_cast<int*>(rows + group * windows.length * kRowBytes) + column % kWindowColumns * 2 + lane % 2;
#pragma unroll 4
      for (int bin = warp / 2 * 2 + lane / 2 % 2; bin < windows.length; bin += blockDim.x / kWarpSize) {
        const int sum = words[bin * (kRowBytes / 4)];
        if (sum == 0) continue;
        words[bin * (kRowBytes / 4)] = 0;
        if (bin < extent.bin_count)
          atomicAdd(&params.sums.values[extent.offset + bin].parts[lane % 2], (unsigned long long)__float2ll_rn(float(sum) * ratio));
      }
    }
    __syncthreads();
  }
}

struct Kernels {
  template <ChannelLayout Layout, int Taps, bool HasGain>
  static auto get() {
    return window_spread_kernel<Layout, Taps, HasGain>;
  }
};

Launch<WindowSpreadParams> WindowSpreadParams::configure() const { return windows.configure<WindowSpreadParams, Kernels>(); }

RFOPS_REGISTER_KERNEL(prepare_sums, PrepareSumsParams, PrepareSumsParams);
RFOPS_REGISTER_KERNEL(window_spread, WindowSpreadParams, WindowSpreadParams);

}  // namespace
}  // namespace rfops
