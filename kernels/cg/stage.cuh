// A stage of CG: a float64 reduction over each item's voxels, a decision, and an update of the voxels.
//
// One block does all three for a small item. A large one takes two launches, and in the second every block
// finishes the reduction, in the same order, and makes the same decision.
#pragma once

#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace rfops {

enum Phase { kReducePhase = 1, kUpdatePhase = 2, kBothPhases = 3 };

// Scalars of one item. Its system is scaled so that the right-hand side and the weights are near one.
struct CgState {
  double is_active;  // first, where the host reads it
  double iteration_count, bb, true_rr, lowest_curvature, highest_curvature, reciprocal_sum, baseline_curvature;
  double rhs_unit, weight, x0_factor, max_diagonal;
  double min_diagonal;         // the preconditioner is this over the diagonal, or one if this is zero
  double alpha, beta, rz, pw;  // of the step that led here, with w = (G + lam) p; alpha is zero if none did
};
static_assert(sizeof(CgState) == kCgStateBytes);

// The scaled lam and the preconditioner, as (batch_size, N), or lam alone as (batch_size).
template <class R>
struct Regularization {
  Span<R> lam, preconditioner;
  RFOPS_FIELDS(lam, preconditioner)

  __device__ R get_lam(int64_t item, int64_t index) const { return lam[preconditioner.size ? index : item]; }
  __device__ R get_preconditioner(int64_t index) const { return preconditioner.size ? preconditioner[index] : 1; }
};

template <class State>
struct StageGrid {
  Span<const State> states;
  Span<State> next_states, snapshots;  // the second launch reads a snapshot, as one of its blocks may overwrite `states`
  Span<double> partials;               // (batch_size, kCgMaxSums, blocks_per_item)
  int64_t voxel_count;
  int batch_size, blocks_per_item;
  Phase phase;
  RFOPS_FIELDS(states, next_states, snapshots, partials, voxel_count, batch_size, blocks_per_item, phase)
};

template <class Stage>
__global__ void __launch_bounds__(kCgThreads, 1) cg_stage_kernel(const __grid_constant__ Stage stage) {
  constexpr int kCount = Stage::kSumCount;
  static_assert(kCount <= kCgMaxSums);
  const auto& grid = stage.grid;
  const int64_t item = blockIdx.x / grid.blocks_per_item, first = item * grid.voxel_count;
  const int block = blockIdx.x % grid.blocks_per_item;
  const auto get_partial = [&](int n, int index) -> double& { return grid.partials[(item * kCgMaxSums + n) * grid.blocks_per_item + index]; };
  const auto visit_voxels = [&](auto visit) {
#pragma unroll 2
    for (int64_t voxel = block * kCgThreads + threadIdx.x; voxel < grid.voxel_count; voxel += grid.blocks_per_item * kCgThreads)
      visit(first + voxel);
  };
  wait_for_previous_kernel();

  auto state = grid.phase == kUpdatePhase ? grid.snapshots[item] : grid.states[item];
  double sums[kCount] = {};
  if (grid.phase & kReducePhase) {
    if (stage.should_reduce(state, item)) visit_voxels([&](int64_t index) { stage.reduce(state, item, index, sums); });
  } else if (int(threadIdx.x) < grid.blocks_per_item) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) sums[n] = get_partial(n, threadIdx.x);
  }
  reduce_block<typename Stage::Operation>(sums);
  if (grid.phase == kReducePhase) {
    if (threadIdx.x) return;
#pragma unroll
    for (int n = 0; n < kCount; ++n) get_partial(n, block) = sums[n];
    if (block == 0) grid.snapshots[item] = state;
    return;
  }
  if (stage.decide(state, item, sums)) visit_voxels([&](int64_t index) { stage.update(state, item, index); });
  if (block == 0 && threadIdx.x == 0) grid.next_states[item] = state;
}

// `decide` returns whether to update the voxels.
template <class Stage, class State, int SumCount, class Reduction = Sum>
struct CgStage {
  using Operation = Reduction;
  static constexpr int kSumCount = SumCount;
  StageGrid<State> grid;

  Launch<Stage> configure() const { return {cg_stage_kernel<Stage>, int64_t(grid.batch_size) * grid.blocks_per_item, kCgThreads}; }
  __device__ bool should_reduce(const State&, int64_t) const { return true; }
};

// Returns a power of two near a magnitude, by which scaling is exact.
__device__ inline double round_to_power_of_two(double magnitude) {
  if (!(magnitude > 0 && magnitude < INFINITY)) return 1;
  return __hiloint2double(__double2hiint(fmin(fmax(magnitude, 0x1p-1000), 0x1p1000)) & 0x7ff00000, 0);
}

template <class R>
__device__ double get_largest_part(Complex<R> value) {
  return fmax(fabs(value.re), fabs(value.im));
}

template <class R>
__device__ Complex<double> widen(Complex<R> value) {
  return value.template as<double>();
}

// Multiplies by a factor that may lie beyond the range of R.
template <class R>
__device__ Complex<R> scale_widely(Complex<R> value, double factor) {
  return (widen(value) * factor).template as<R>();
}

}  // namespace rfops
