// Moves images between two grids that differ on one axis, under the phasor of an aperture's centre.
//
// A thread block takes 32 lines along that axis and one chunk of their target points. It multiplies the source
// points of the chunk's segment by a real matrix.
#include "common/launch.cuh"
#include "common/propagation.cuh"

namespace rfops {
namespace {

constexpr int kLines = kResampleLines, kThreads = kResampleWarps * kWarpSize, kSourceStep = 32;

struct Chunk {
  int first_source, source_count, first_target, target_count, first_weight;
};

template <class R>
struct alignas(16) WeightVector {
  R values[4];
};

template <class R>
struct ResampleParams {
  ComplexSpan<R> source, target;
  Span<const Chunk> chunks;
  Span<const WeightVector<R>> weights;  // each chunk's (source points, kResampleWarps * targets_per_thread / 4)
  // Squared distances on each axis from the centre's transmitter and receiver.
  Span<const double2> source_squares, target_squares, slow_squares, fast_squares;
  int64_t stride;  // between the points of a line
  double cycles_per_metre;
  int batch_size, targets_per_thread;
  bool is_monostatic, accumulates;
  RFOPS_FIELDS(source, target, chunks, weights, source_squares, target_squares, slow_squares, fast_squares, stride,
               cycles_per_metre, batch_size, targets_per_thread, is_monostatic, accumulates)

  Launch<ResampleParams> configure() const;
  __host__ __device__ int64_t get_line_count() const { return batch_size * slow_squares.size * fast_squares.size; }

  __device__ Complex<R> compute_centre_phasor(double2 lateral, double2 axial) const {
    if (cycles_per_metre == 0) return {1, 0};
    const double to_tx = compute_root(lateral.x + axial.x), to_rx = is_monostatic ? to_tx : compute_root(lateral.y + axial.y);
    return compute_phasor(R(compute_fraction(to_tx + to_rx, cycles_per_metre)));
  }
};

struct Line {
  double2 squares;
  int64_t first_source, first_target;  // -1 past the last line
};

template <class R, int Targets>
__global__ void __launch_bounds__(kThreads) resample_kernel(const __grid_constant__ ResampleParams<R> params) {
  constexpr int kChunkSize = kResampleWarps * Targets;
  __shared__ Complex<R> values[kChunkSize][kLines + 1];
  __shared__ Line lines[kLines];
  const int thread = threadIdx.x, warp = thread / kWarpSize, lane = thread % kWarpSize;
  const Chunk chunk = params.chunks[blockIdx.x % unsigned(params.chunks.size)];
  if (thread < kLines) {
    const int64_t line = int64_t(blockIdx.x / unsigned(params.chunks.size)) * kLines + thread;
    const double2 slow = params.slow_squares[line / params.fast_squares.size % params.slow_squares.size];
    const double2 fast = params.fast_squares[line % params.fast_squares.size];
    const auto get_first = [&](int64_t point_count) {
      return line < params.get_line_count() ? line / params.stride * point_count * params.stride + line % params.stride : -1;
    };
    lines[thread] = {{slow.x + fast.x + 1e-300, slow.y + fast.y + 1e-300}, get_first(params.source_squares.size), get_first(params.target_squares.size)};
  }
  // Visits 32 points of every line, with a warp's lanes along whichever is contiguous in memory.
  const auto visit_points = [&](int point_count, auto visit) {
#pragma unroll
    for (int n = warp; n < warp + kLines; n += kResampleWarps) {
      const int line = params.stride < 4 ? n : lane, point = params.stride < 4 ? lane : n;
      if (point < point_count && lines[line].first_source >= 0) visit(line, point);
    }
  };
  wait_for_previous_kernel();

  Complex<R> sums[Targets] = {};
  for (int first = 0; first < chunk.source_count; first += kSourceStep) {
    const int point_count = min(kSourceStep, chunk.source_count - first);
    __syncthreads();
    visit_points(point_count, [&](int line, int point) {
      const int index = chunk.first_source + first + point;
      values[point][line] = params.source[lines[line].first_source + index * params.stride] *
                            params.compute_centre_phasor(lines[line].squares, params.source_squares[index]).conj();
    });
    __syncthreads();
    if (warp * Targets >= chunk.target_count) continue;
#pragma unroll 4
    for (int point = 0; point < point_count; ++point) {
      const Complex<R> value = values[point][lane];
#pragma unroll
      for (int vector = 0; vector < Targets / 4; ++vector) {
        const WeightVector<R> weights = params.weights[chunk.first_weight + ((first + point) * kResampleWarps + warp) * (Targets / 4) + vector];
#pragma unroll
        for (int n = 0; n < 4; ++n) sums[4 * vector + n].add_product(value, weights.values[n]);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < Targets; ++n) values[warp * Targets + n][lane] = sums[n];
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kChunkSize; first += kSourceStep)
    visit_points(chunk.target_count - first, [&](int line, int point) {
      const int index = chunk.first_target + first + point;
      Complex<R>& target = params.target[lines[line].first_target + index * params.stride];
      Complex<R> result = params.accumulates ? target : Complex<R>{};
      result.add_product(values[first + point][line], params.compute_centre_phasor(lines[line].squares, params.target_squares[index]));
      target = result;
    });
}

template <class R>
Launch<ResampleParams<R>> ResampleParams<R>::configure() const {
  if (targets_per_thread != 4 && targets_per_thread != 8) throw std::invalid_argument("targets_per_thread must be 4 or 8");
  return {targets_per_thread == 4 ? resample_kernel<R, 4> : resample_kernel<R, 8>, ceil_div(get_line_count(), kLines) * chunks.size, kThreads};
}

RFOPS_REGISTER_KERNEL(resample, ResampleParams<float>, ResampleParams<double>);

}  // namespace
}  // namespace rfops
