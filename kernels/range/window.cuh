// What the two fast voxel kernels share. They work in single precision.
//
// A thread block holds one tile of voxels in registers and takes one block of channels at a time. The bins
// that the tile reaches, a window of each channel's profile, lie in shared memory with one channel in each
// column of a 128-byte row. Lane l visits column (step ^ l), so there are no bank conflicts in any geometry.
#pragma once

#include "common/launch.cuh"
#include "common/propagation.cuh"
#include "common/voxels.cuh"
#include "range/interpolation_kernel.cuh"

namespace rfops {

constexpr int kWindowMaxThreads = 512, kRowBytes = 128, kFirstRx = kWindowAntennas / 2;
constexpr int kFractionBits = 22;  // of a fixed-point row coordinate
static_assert(kWindowMaxRows == 1 << (32 - kFractionBits) && kWindowColumns * sizeof(Complex<float>) == kRowBytes);

// The 16 channels of a group have one antenna each, two each, or are 4 transmitters by 4 receivers.
enum ChannelLayout { kMonostatic, kBistatic, kArray };

struct Windows {
  Antennas antennas;
  Tiles tiles;
  InterpolationKernel<float> kernel;  // with doubled rates for monostatic channels
  Span<const int> block_antennas;     // (blocks, kWindowAntennas), -1 for none
  Span<const int> block_channels;     // (blocks, max_group_count, kWindowColumns), -1 for none
  Span<const int> group_counts;       // (blocks)
  ChannelLayout layout;
  int length, max_group_count, channel_count, batch_size, split_count, thread_count;
  RFOPS_FIELDS(antennas, tiles, kernel, block_antennas, block_channels, group_counts, layout, length, max_group_count,
               channel_count, batch_size, split_count, thread_count)

  // `Kernels::get<Layout, Taps, HasGain>()` returns an instance of a kernel.
  template <class Params, class Kernels>
  Launch<Params> configure() const {
    const auto select = [&]<ChannelLayout Layout>() {
      if (antennas.has_gain()) return kernel.is_narrow() ? Kernels::template get<Layout, 4, true>() : Kernels::template get<Layout, 6, true>();
      return kernel.is_narrow() ? Kernels::template get<Layout, 4, false>() : Kernels::template get<Layout, 6, false>();
    };
    if (length * max_group_count > kWindowMaxRows) throw std::invalid_argument("length times max_group_count exceeds the row limit");
    return {layout == kArray      ? select.template operator()<kArray>()
            : layout == kBistatic ? select.template operator()<kBistatic>()
                                  : select.template operator()<kMonostatic>(),
            tiles.boxes.size * batch_size * split_count, thread_count, length * max_group_count * kRowBytes};
  }
};

struct WindowJob {
  unsigned tile, item, split;
  int first_block, last_block;

  __device__ explicit WindowJob(const Windows& windows) {
    const unsigned tile_count = unsigned(windows.tiles.boxes.size), rest = blockIdx.x / tile_count;
    const unsigned block_count = unsigned(windows.group_counts.size);
    tile = blockIdx.x % tile_count, item = rest % windows.batch_size, split = rest / windows.batch_size;
    first_block = block_count * split / windows.split_count, last_block = block_count * (split + 1) / windows.split_count;
  }
};

// One antenna's term of a channel's phasor and of its fixed-point row coordinate.
struct WindowPath {
  Complex<float> phasor;
  uint32_t coordinate;
};

// The part of a channel's profile that lies in its window.
struct WindowExtent {
  int64_t offset;
  int bin_count;  // 0 for an empty column
};

// A block of channels as one tile sees it, in shared memory.
template <ChannelLayout Layout, bool HasGain>
struct ChannelBlock {
  static constexpr int kRxCount = Layout == kArray ? 4 : 1, kTxPerGroup = kWindowColumns / kRxCount;

  double2 xy[kWindowAntennas], z_and_bias[kWindowAntennas];
  HalfIntegerGain gains[HasGain ? kWindowAntennas : 1];
  float relative_gains[HasGain ? kWindowAntennas : 1];  // at the tile's centre, over the antenna's bound
  int first_bins[kWindowAntennas], channels[kWindowMaxGroups * kWindowColumns], group_count;

  // With `IsNormalised`, each gain is divided by its value at the tile's centre.
  template <bool IsNormalised>
  __device__ void load(const Windows& windows, unsigned tile, int block) {
    const int thread = reload_thread_index(), column_count = windows.max_group_count * kWindowColumns;
    for (int column = thread; column < column_count; column += blockDim.x)
      channels[column] = windows.block_channels[int64_t(block) * column_count + column];
    if (thread == 0) group_count = windows.group_counts[block];
    const int index = thread < kWindowAntennas ? windows.block_antennas[int64_t(block) * kWindowAntennas + thread] : -1;
    if (index < 0) return;

    const Antenna antenna = windows.antennas.table[index];
    const BoundingBox& bounds = windows.tiles.bounds[tile];
    const double rate = windows.kernel.bins_per_metre;
    const double excess = compute_distance(bounds.get_nearest_point(antenna.position) - antenna.position) - antenna.min_distance;
    const int first_bin = max(int(excess * rate), 0) & ~1;  // even, so that two bins move together
    // A transmitter also carries its group's first row, and the half that rounds the sum to the nearest row.
    const double row = Layout == kMonostatic || thread < kFirstRx ? thread / kTxPerGroup * windows.length + 0.5 : 0;
    xy[thread] = {antenna.position.x, antenna.position.y};
    z_and_bias[thread] = {antenna.position.z, 0x1.8p30 + fma(-antenna.min_distance, rate, row - first_bin)};
    first_bins[thread] = first_bin;
    if constexpr (HasGain) {
      HalfIntegerGain gain = create_gain(antenna, 1);
      if constexpr (IsNormalised) {
        const Point displacement = bounds.get_centre() - antenna.position;
        gain.scale = 1 / gain.evaluate(windows.antennas, displacement, compute_distance(displacement));
        relative_gains[thread] = float(1 / (gain.scale * windows.antennas.gain_bounds[index]));
      }
      gains[thread] = gain;
    }
  }

  __device__ static unsigned get_tx(unsigned column) { return column / kRxCount; }
  __device__ static unsigned get_rx(unsigned column) {
    return Layout == kMonostatic ? column : kFirstRx + (Layout == kArray ? column % kRxCount : column);
  }

  __device__ WindowExtent get_extent(const Windows& windows, unsigned item, int column) const {
    const int channel = channels[column], bin_count = windows.kernel.bin_count;
    const int first_bin = first_bins[get_tx(column)] + (Layout == kMonostatic ? 0 : first_bins[get_rx(column)]);
    return {(int64_t(item) * windows.channel_count + channel) * bin_count + first_bin, channel < 0 ? 0 : bin_count - first_bin};
  }

  template <int Count>
  __device__ void compute_paths(const Windows& windows, int slot, const Point* positions, float sign, WindowPath (&paths)[Count]) const {
    const double2 first = xy[slot], second = z_and_bias[slot];
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const Point displacement = positions[n] - Point{first.x, first.y, second.x};
      const double distance = compute_distance(displacement);
      paths[n] = {compute_fixed_point_phasor(distance, windows.kernel.cycles_per_metre, sign),
                  uint32_t(__double2loint(fma(distance, windows.kernel.bins_per_metre, second.y)))};
      if constexpr (HasGain) {
        const float gain = gains[slot].evaluate(windows.antennas, displacement, distance);
        paths[n].phasor = paths[n].phasor * (Layout == kMonostatic ? gain * gain : gain);
      }
    }
  }

  // Visits every channel for each of the thread's voxels. For a voxel and a transmitter, `visit` gets the voxel's
  // number, the transmitter's phasor, and a function that it must call with a visitor of that transmitter's
  // channels. This gets the receiver's phasor, the byte offset of the first tap, and the taps' weights.
  template <int Taps, class Visit>
  __device__ void visit_channels(const Windows& windows, const Point (&positions)[kWindowThreadVoxels], float sign,
                                 unsigned lane_offset, Visit visit) const {
    constexpr int kUnroll = Layout == kArray ? 2 : kWindowThreadVoxels;  // as many paths as the registers hold
    const int tx_count = group_count * kTxPerGroup;
#pragma unroll
    for (int first = 0; first < kWindowThreadVoxels; first += kUnroll) {
      const unsigned lane = unsigned(reload_thread_index()) % kWindowColumns;
      WindowPath tx[kUnroll], rx[kRxCount][kUnroll] = {};
      if constexpr (Layout == kArray) {
#pragma unroll
        for (int r = 0; r < kRxCount; ++r) compute_paths(windows, get_rx(r ^ lane), positions + first, sign, rx[r]);
      }
#pragma unroll 1
      for (int step = 0; step < tx_count; ++step) {
        const unsigned column = step * kRxCount ^ lane;
        const unsigned column_offset = (step * kRxCount * 8 ^ lane_offset) % kRowBytes;
        compute_paths(windows, get_tx(column), positions + first, sign, tx);
        if constexpr (Layout == kBistatic) compute_paths(windows, get_rx(column), positions + first, sign, rx[0]);
#pragma unroll
        for (int n = 0; n < kUnroll; ++n)
          visit(first + n, tx[n].phasor, [&](auto visit_channel) {
#pragma unroll
            for (int r = 0; r < kRxCount; ++r) {
              const uint32_t coordinate = tx[n].coordinate + rx[r][n].coordinate;
              float weights[Taps];
              // The fraction bits under the exponent of 2 give a number from 2 to 3.
              windows.kernel.compute_weights(__int_as_float(mask_and_set(coordinate, (1 << kFractionBits) - 1, 0x40000000)) - 2.5f, weights);
              visit_channel(rx[r][n].phasor, (coordinate >> kFractionBits) * kRowBytes + (column_offset ^ r * 8), weights);
            }
          });
      }
    }
  }
};

}  // namespace rfops
