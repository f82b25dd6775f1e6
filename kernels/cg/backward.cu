// The reverse-mode derivative of CG's steps as they were taken, for the right-hand side and lam.
//
// With M the preconditioner, w = (G + lam) p and rz = r.M r, a step is
//     alpha = rz / p.w,   x += alpha p,   r' = r - alpha w,   beta = rz' / rz,   p' = M r' + beta p.
// Names that end in _bar are gradients. The matrix is divided by its highest curvature, since w_bar scales
// as its inverse square.
#include "cg/stage.cuh"

namespace rfops {
namespace {

struct BackwardState {
  double x_bar_unit, inverse_scale, preconditioner_slope, rhs_factor, lam_factor;
  double rz_bar;  // from later steps
  double alpha, beta, pw_bar, next_rz_bar;
};
static_assert(sizeof(BackwardState) == kCgBackwardStateBytes);

template <class R>
struct Gradients {
  ComplexSpan<R> x_bar, r_bar, p_bar, w_bar, product;  // `product` is G w_bar, which p_bar still lacks
  Span<R> lam_bar;
  RFOPS_FIELDS(x_bar, r_bar, p_bar, w_bar, product, lam_bar)

  __device__ Complex<R> get_x_bar(const BackwardState& state, int64_t index) const { return scale_widely(x_bar[index], 1 / state.x_bar_unit); }
  __device__ Complex<R> get_p_bar(const BackwardState& state, int64_t index) const { return p_bar[index] + product[index] * R(state.inverse_scale); }

  // Returns the whole gradient of r, through p = M r + ... and rz = r.M r, and adds that of M to lam_bar.
  __device__ Complex<R> propagate_to_r(const BackwardState& state, int64_t index, Complex<R> r, R m, R rz_bar) const {
    const Complex<R> z_bar = get_p_bar(state, index) + r * rz_bar;
    lam_bar[index] += R(state.preconditioner_slope) * m * m * z_bar.dot(r);
    return r_bar[index] + (z_bar + r * rz_bar) * m;
  }
};

template <class R>
struct BackwardSetup : CgStage<BackwardSetup<R>, BackwardState, 1, Maximum> {
  Gradients<R> gradients;
  Span<const CgState> final_states;
  using BackwardSetup::CgStage::grid;
  RFOPS_FIELDS(grid, gradients, final_states)

  __device__ void reduce(const BackwardState&, int64_t, int64_t index, double (&maxima)[1]) const {
    maxima[0] = fmax(maxima[0], get_largest_part(gradients.x_bar[index]));
  }

  __device__ bool decide(BackwardState& state, int64_t item, const double (&maxima)[1]) const {
    const CgState& last = final_states[item];
    const double scale = round_to_power_of_two(last.highest_curvature);
    state = {round_to_power_of_two(maxima[0]), 1 / scale, last.min_diagonal ? -scale / last.min_diagonal : 0};
    state.rhs_factor = state.x_bar_unit / (scale * last.weight) + 0 * last.true_rr;
    state.lam_factor = state.rhs_factor * last.rhs_unit / (scale * last.weight);
    return true;
  }

  __device__ void update(const BackwardState&, int64_t, int64_t index) const {
    gradients.r_bar[index] = gradients.p_bar[index] = gradients.w_bar[index] = gradients.product[index] = {};
    gradients.lam_bar[index] = 0;
  }
};

template <class R>
struct BackwardIteration : CgStage<BackwardIteration<R>, BackwardState, 3> {
  Gradients<R> gradients;
  ComplexSpan<R> p, product, next_r;
  Span<const CgState> step_states;
  Regularization<R> regularization;
  using BackwardIteration::CgStage::grid;
  RFOPS_FIELDS(grid, gradients, p, product, next_r, step_states, regularization)

  __device__ Complex<R> get_w(const BackwardState& state, int64_t item, int64_t index) const {
    return (product[index] + p[index] * regularization.get_lam(item, index)) * R(state.inverse_scale);
  }

  __device__ bool should_reduce(const BackwardState&, int64_t item) const { return step_states[item].alpha != 0; }

  __device__ void reduce(const BackwardState& state, int64_t item, int64_t index, double (&sums)[3]) const {
    const double m = regularization.get_preconditioner(index);
    const Complex<double> direction = widen(p[index]), w = widen(get_w(state, item, index)), p_bar = widen(gradients.get_p_bar(state, index));
    sums[0] += p_bar.dot(direction);
    sums[1] += widen(gradients.get_x_bar(state, index)).dot(direction) - (widen(gradients.r_bar[index]) + p_bar * m).dot(w);
    sums[2] += m * widen(next_r[index]).dot(w);
  }

  __device__ bool decide(BackwardState& state, int64_t item, const double (&sums)[3]) const {
    const CgState& step = step_states[item];
    if (step.alpha == 0) return false;  // as were all later ones, so every gradient is still zero
    const double beta_bar = sums[0], pw = step.pw * state.inverse_scale;
    state.alpha = step.alpha / state.inverse_scale, state.beta = step.beta;
    state.next_rz_bar = state.rz_bar + beta_bar / step.rz;
    const double alpha_bar = sums[1] - 2 * state.next_rz_bar * sums[2];
    state.pw_bar = -alpha_bar * state.alpha / pw;
    state.rz_bar = alpha_bar / pw - beta_bar * step.beta / step.rz;
    return true;
  }

  __device__ void update(const BackwardState& state, int64_t item, int64_t index) const {
    const R alpha = R(state.alpha), pw_bar = R(state.pw_bar), lam = regularization.get_lam(item, index) * R(state.inverse_scale);
    const Complex<R> r_bar = gradients.propagate_to_r(state, index, next_r[index], regularization.get_preconditioner(index), R(state.next_rz_bar));
    const Complex<R> w_bar = p[index] * pw_bar - r_bar * alpha;
    gradients.p_bar[index] = gradients.get_p_bar(state, index) * R(state.beta) + gradients.get_x_bar(state, index) * alpha +
                             get_w(state, item, index) * pw_bar + w_bar * lam;
    gradients.r_bar[index] = r_bar, gradients.w_bar[index] = w_bar;
    gradients.lam_bar[index] += w_bar.dot(p[index]);
  }
};

// Goes back through the start, r = b and p = M r, and returns to the caller's units. It needs no reduction.
template <class R>
struct BackwardFinish : CgStage<BackwardFinish<R>, BackwardState, 1> {
  Gradients<R> gradients;
  ComplexSpan<R> r, rhs_gradient;
  Span<double> lam_gradient;  // (batch_size, N)
  Regularization<R> regularization;
  using BackwardFinish::CgStage::grid;
  RFOPS_FIELDS(grid, gradients, r, rhs_gradient, lam_gradient, regularization)

  __device__ bool should_reduce(const BackwardState&, int64_t) const { return false; }
  __device__ void reduce(const BackwardState&, int64_t, int64_t, double (&)[1]) const {}
  __device__ bool decide(BackwardState&, int64_t, const double (&)[1]) const { return true; }

  __device__ void update(const BackwardState& state, int64_t, int64_t index) const {
    const Complex<R> r_bar = gradients.propagate_to_r(state, index, r[index], regularization.get_preconditioner(index), R(state.rz_bar));
    rhs_gradient[index] = scale_widely(r_bar, state.rhs_factor);
    lam_gradient[index] = gradients.lam_bar[index] * state.lam_factor;
  }
};

RFOPS_REGISTER_KERNEL(cg_backward_setup, BackwardSetup<float>, BackwardSetup<double>);
RFOPS_REGISTER_KERNEL(cg_backward_iteration, BackwardIteration<float>, BackwardIteration<double>);
RFOPS_REGISTER_KERNEL(cg_backward_finish, BackwardFinish<float>, BackwardFinish<double>);

}  // namespace
}  // namespace rfops
