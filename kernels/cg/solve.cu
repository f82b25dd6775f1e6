// Preconditioned conjugate gradients for (G + lam) x = b, with every decision made on the device.
//
// docs/solvers.md gives the rules for stopping.
#include "cg/stage.cuh"

namespace rfops {
namespace {

struct StoppingCriteria {
  double tol, squared_threshold, eps, accuracy, max_iter, restart_gain, noise_floor, curvature_drop;
  RFOPS_FIELDS(tol, squared_threshold, eps, accuracy, max_iter, restart_gain, noise_floor, curvature_drop)
};

// Scales the system, and sets its preconditioner and starting point.
template <class R>
struct Setup : CgStage<Setup<R>, CgState, 6, Maximum> {
  ComplexSpan<R> rhs, x0, x;
  Span<const double> lam, weights;  // G has been divided by `weights`, which may be empty
  Span<const R> gram_diagonal;
  Regularization<R> regularization;
  int64_t lam_item_stride, lam_voxel_stride;
  double min_damping;
  using Setup::CgStage::grid;
  RFOPS_FIELDS(grid, rhs, x0, x, lam, weights, gram_diagonal, regularization, lam_item_stride, lam_voxel_stride, min_damping)

  __device__ double get_weight(int64_t item) const { return weights.size ? weights[weights.size > 1 ? item : 0] : 1; }
  __device__ R get_scaled_lam(int64_t item, int64_t index) const {
    const double value = lam[item * lam_item_stride + (index - item * grid.voxel_count) * lam_voxel_stride];
    return R(weights.size ? value / get_weight(item) : value);
  }

  __device__ void reduce(const CgState&, int64_t item, int64_t index, double (&maxima)[6]) const {
    const double own_lam = get_scaled_lam(item, index);
    maxima[0] = fmax(maxima[0], get_largest_part(rhs[index]));
    if (!(own_lam >= 0 && own_lam < INFINITY)) maxima[1] = 1;
    if (!gram_diagonal.size) return;
    const double diagonal = gram_diagonal[index] + own_lam;
    maxima[2] = fmax(maxima[2], own_lam), maxima[3] = fmax(maxima[3], double(gram_diagonal[index]));
    if (diagonal > 0) maxima[4] = fmax(maxima[4], 1 / diagonal);
    maxima[5] = fmax(maxima[5], diagonal);
  }

  __device__ bool decide(CgState& state, int64_t item, const double (&maxima)[6]) const {
    state = {};
    state.rhs_unit = maxima[1] ? NAN : round_to_power_of_two(maxima[0]);  // an invalid lam makes the item NaN
    state.weight = get_weight(item);
    // Preconditioned steps leave the range of the adjoint, and a tiny lam would not bring them back.
    state.min_diagonal = maxima[4] > 0 && maxima[2] >= min_damping * maxima[3] ? 1 / maxima[4] : 0;
    state.x0_factor = maxima[0] ? state.weight / state.rhs_unit : 0, state.max_diagonal = maxima[5];
    return true;
  }

  __device__ void update(const CgState& state, int64_t item, int64_t index) const {
    x[index] = x0.size ? scale_widely(x0[index], state.x0_factor) : Complex<R>{};
    if (gram_diagonal.size) {
      const R own_lam = regularization.lam[index] = get_scaled_lam(item, index);
      const double diagonal = double(gram_diagonal[index]) + own_lam;
      regularization.preconditioner[index] = state.min_diagonal ? R(state.min_diagonal / (diagonal > 0 ? diagonal : state.max_diagonal)) : 1;
    } else if (index == item * grid.voxel_count) {
      regularization.lam[item] = get_scaled_lam(item, index);
    }
  }
};

// Computes the true residual. With `r` and `p` it starts a search from there, and with `solution` it reports.
template <class R>
struct Residual : CgStage<Residual<R>, CgState, 2> {
  ComplexSpan<R> rhs, x, product, r, p, solution;  // `product` is G x, or empty for zero
  Regularization<R> regularization;
  StoppingCriteria criteria;
  Span<int64_t> iteration_counts;
  Span<R> residuals;
  Span<bool> converged;
  using Residual::CgStage::grid;
  RFOPS_FIELDS(grid, rhs, x, product, r, p, solution, regularization, criteria, iteration_counts, residuals, converged)

  __device__ void reduce(const CgState& state, int64_t item, int64_t index, double (&sums)[2]) const {
    const Complex<R> b = scale_widely(rhs[index], 1 / state.rhs_unit);
    Complex<R> residual = product.size ? b - product[index] : b;
    residual.add_product(x[index], -regularization.get_lam(item, index));
    if (r.size) r[index] = residual, p[index] = residual * regularization.get_preconditioner(index);
    sums[0] += widen(residual).dot(widen(residual)), sums[1] += widen(b).dot(widen(b));
  }

  __device__ bool decide(CgState& state, int64_t, const double (&sums)[2]) const {
    const bool is_improving = state.true_rr == 0 || sums[0] < criteria.restart_gain * state.true_rr;
    state.true_rr = sums[0], state.bb = sums[1];
    state.is_active = is_improving && sums[0] > criteria.squared_threshold * state.bb && state.iteration_count < criteria.max_iter;
    return solution.size;
  }

  __device__ void update(const CgState& state, int64_t item, int64_t index) const {
    // An item that met NaN must not look solved.
    solution[index] = scale_widely(x[index], state.rhs_unit / state.weight + 0 * state.true_rr);
    if (index != item * grid.voxel_count) return;
    const double residual = sqrt(state.true_rr / fmax(state.bb, 0x1p-1022));
    iteration_counts[item] = int64_t(state.iteration_count), residuals[item] = R(residual), converged[item] = residual <= criteria.tol;
  }
};

// One step. The next residual's norms follow from this one's inner products, so one reduction is enough; the
// next step checks them against the residual itself.
template <class R>
struct Iteration : CgStage<Iteration<R>, CgState, 9> {
  enum { kRr, kRz, kPw, kDamping, kPp, kRw, kWw, kZw, kWmw };
  ComplexSpan<R> x, r, p, product, next_r, next_p;  // `product` is G p
  Regularization<R> regularization;
  StoppingCriteria criteria;
  using Iteration::CgStage::grid;
  RFOPS_FIELDS(grid, x, r, p, product, next_r, next_p, regularization, criteria)

  __device__ bool should_reduce(const CgState& state, int64_t) const { return state.is_active; }

  __device__ void reduce(const CgState&, int64_t item, int64_t index, double (&sums)[9]) const {
    const double lam = regularization.get_lam(item, index), m = regularization.get_preconditioner(index);
    const Complex<double> residual = widen(r[index]), direction = widen(p[index]), w = widen(product[index]) + direction * lam;
    const double rr = residual.dot(residual), pp = direction.dot(direction), rw = residual.dot(w), ww = w.dot(w);
    sums[kRr] += rr, sums[kRz] += m * rr, sums[kPw] += direction.dot(w), sums[kDamping] += lam * pp, sums[kPp] += pp;
    sums[kRw] += rw, sums[kWw] += ww, sums[kZw] += m * rw, sums[kWmw] += m * ww;
  }

  __device__ bool decide(CgState& state, int64_t, const double (&sums)[9]) const {
    const double rr = sums[kRr], threshold = criteria.squared_threshold * state.bb;
    state.alpha = 0;
    if (!(state.is_active = state.is_active && rr > threshold)) return false;

    const double curvature = sums[kPw] / sums[kPp], scale = state.highest_curvature * sums[kPp];
    const double noise_floor = criteria.noise_floor * criteria.accuracy;
    state.reciprocal_sum += state.bb / rr;
    const bool is_within_accuracy = rr <= criteria.accuracy * criteria.accuracy * state.bb && sums[kDamping] <= criteria.accuracy * scale;
    const bool is_at_noise_floor = state.reciprocal_sum * noise_floor * noise_floor >= 1;
    const bool is_drifting =
        is_at_noise_floor && sums[kDamping] <= criteria.eps * scale && criteria.curvature_drop * curvature < state.baseline_curvature;
    if (is_drifting) state.true_rr = -1;  // no residual improves on this, which rules out a restart
    state.is_active = curvature > criteria.eps * state.highest_curvature && !(is_within_accuracy && curvature < state.lowest_curvature) && !is_drifting;
    if (!state.is_active) return false;

    const bool is_first = state.highest_curvature == 0;
    state.lowest_curvature = is_first ? curvature : fmin(state.lowest_curvature, curvature);
    state.highest_curvature = fmax(state.highest_curvature, curvature);
    if (is_first || !is_at_noise_floor) state.baseline_curvature = state.lowest_curvature;

    const double alpha = state.alpha = R(sums[kRz] / sums[kPw]);
    state.rz = sums[kRz], state.pw = sums[kPw];
    state.beta = fmax(1 + alpha * (alpha * sums[kWmw] - 2 * sums[kZw]) / sums[kRz], 0.0);
    // The margin covers the cancellation in this estimate.
    const double next_rr = rr * (1 + 1e-12) + alpha * (alpha * sums[kWw] - 2 * sums[kRw]);
    state.is_active = ++state.iteration_count < criteria.max_iter && !(next_rr <= threshold);
    return true;
  }

  __device__ void update(const CgState& state, int64_t item, int64_t index) const {
    const Complex<R> direction = p[index];
    Complex<R> w = product[index], residual = r[index];
    w.add_product(direction, regularization.get_lam(item, index));
    residual.add_product(w, -R(state.alpha));
    x[index].add_product(direction, R(state.alpha));
    next_r[index] = residual, next_p[index] = residual * regularization.get_preconditioner(index) + direction * R(state.beta);
  }
};

RFOPS_REGISTER_KERNEL(cg_setup, Setup<float>, Setup<double>);
RFOPS_REGISTER_KERNEL(cg_residual, Residual<float>, Residual<double>);
RFOPS_REGISTER_KERNEL(cg_iteration, Iteration<float>, Iteration<double>);

}  // namespace
}  // namespace rfops
