// The fast voxel stage, adjoint: profiles to images through windows in shared memory.
#include "common/image_output.cuh"
#include "range/window.cuh"

namespace rfops {
namespace {

struct WindowInterpolateParams {
  Windows windows;
  Span<const float4> profiles;  // (batch_size, channels, bins / 2): two bins each
  ImageOutput<float> output;
  RFOPS_FIELDS(windows, profiles, output)

  Launch<WindowInterpolateParams> configure() const;
};

template <ChannelLayout Layout, int Taps, bool HasGain>
__global__ void __launch_bounds__(kWindowMaxThreads) window_interpolate_kernel(const __grid_constant__ WindowInterpolateParams params) {
  __shared__ ChannelBlock<Layout, HasGain> blocks[2];
  char* const rows = get_dynamic_shared_memory();
  const Windows& windows = params.windows;
  const WindowJob job(windows);

  Point positions[kWindowThreadVoxels];
  Complex<float> totals[kWindowThreadVoxels] = {};
#pragma unroll
  for (int n = 0; n < kWindowThreadVoxels; ++n) positions[n] = windows.tiles.get_voxel(job.tile, n * blockDim.x + threadIdx.x).position;
  blocks[job.first_block % 2].template load<false>(windows, job.tile, job.first_block);
  wait_for_previous_kernel();

  for (int index = job.first_block; index < job.last_block; ++index) {
    const auto& block = blocks[index % 2];
    const unsigned thread = reload_thread_index();
    __syncthreads();
    for (int group = 0; group < block.group_count; ++group) {
      const WindowExtent extent = block.get_extent(windows, job.item, group * kWindowColumns + thread % kWindowColumns);
      auto* column = reinterpret_cast<Complex<float>*>(rows + group * windows.length * kRowBytes) + thread % kWindowColumns;
#pragma unroll 4
      for (int bin = thread / kWindowColumns * 2; bin < windows.length; bin += blockDim.x / kWindowColumns * 2) {
        const float4 pair = bin < extent.bin_count ? params.profiles[(extent.offset + bin) >> 1] : float4{};
        column[bin * kWindowColumns] = {pair.x, pair.y}, column[(bin + 1) * kWindowColumns] = {pair.z, pair.w};
      }
    }
    if (index + 1 < job.last_block) blocks[(index + 1) % 2].template load<false>(windows, job.tile, index + 1);
    __syncthreads();

    Complex<float> sums[kWindowThreadVoxels] = {};
    const auto add_transmitter = [&](int voxel, Complex<float> tx, auto visit_receivers) {
      Complex<float> term;
      bool is_first = true;
      visit_receivers([&](Complex<float> rx, unsigned offset, const float (&weights)[Taps]) {
        const auto* bins = reinterpret_cast<const Complex<float>*>(rows + offset);
        Complex<float> value = load_shared(bins) * weights[0];
#pragma unroll
        for (int tap = 1; tap < Taps; ++tap) value.add_product(load_shared(bins + tap * kWindowColumns), weights[tap]);
        if (is_first)
          term = Layout == kMonostatic ? value : value * rx;
        else
          term.add_product(value, rx);
        is_first = false;
      });
      sums[voxel].add_product(term, tx);
    };
    block.template visit_channels<Taps>(windows, positions, 1, thread % kWindowColumns * 8, add_transmitter);
#pragma unroll
    for (int n = 0; n < kWindowThreadVoxels; ++n) totals[n] += sums[n];
  }

  int64_t indices[kWindowThreadVoxels];
#pragma unroll
  for (int n = 0; n < kWindowThreadVoxels; ++n) {
    const int64_t index = windows.tiles.get_voxel(job.tile, n * blockDim.x + reload_thread_index()).index;
    indices[n] = index < 0 ? -1 : job.item * windows.tiles.voxels.get_count() + index;
  }
  params.output.store(job.item * windows.tiles.boxes.size + job.tile, job.split, indices, totals);
}

struct Kernels {
  template <ChannelLayout Layout, int Taps, bool HasGain>
  static auto get() {
    return window_interpolate_kernel<Layout, Taps, HasGain>;
  }
};

Launch<WindowInterpolateParams> WindowInterpolateParams::configure() const {
  return windows.configure<WindowInterpolateParams, Kernels>();
}

RFOPS_REGISTER_KERNEL(window_interpolate, WindowInterpolateParams, WindowInterpolateParams);

}  // namespace
}  // namespace rfops
