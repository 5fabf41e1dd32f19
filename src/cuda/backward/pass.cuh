// The main loop of the backward pass, for either side and any GPU.
//
// A `Config` is a `Geometry`, with what differs between GPUs:
//   Params                the kernel's argument: `PassParams` or more
//   Memory                the block's shared memory: `Tiles<Config>` or more
//   Products<T>           the matrix products
//   has_boxes(params)     whether `load_box` can load a whole strip in one piece; see feed.cuh
//   publish_stores()      what must come between plain stores to shared memory and the products
#pragma once

#include "cuda/backward/feed.cuh"
#include "cuda/fragment.cuh"

namespace trunkline::cuda::gradient {

/// A lane's part of what one step finds, rounded in pairs for the next products.
template <class Config>
struct Weights {
  uint32_t p[Config::kPassingRows / 4];
  uint32_t d_s[Config::kPassingRows / 4];
};

/// A lane's part of the own rows' gradients, by operand. dO has none.
template <class Config>
struct Gradients {
  float first[Config::kColumns / 2] = {};
  float second[Config::kOwnsKeys ? Config::kColumns / 2 : 1] = {};
};

template <class T, class Config>
class Pass {
 public:
  using Params = typename Config::Params;

  TL_DEVICE Pass(const Params& params, typename Config::Memory& shared, const Share<Config>& share)
      : params_(params), shared_(shared), share_(share), warp_(warp_index()) {}

  TL_DEVICE void run() {
    typename Config::template Products<T> products(params_, shared_, warp_);
    TileFeed<Config> feed(params_, shared_, share_, warp_);
    Gradients<Config> gradients;
    if (!Config::kOwnsKeys) fetch_own_terms();

    int lap = -1;
    uint32_t step = 0;
    for (Walk<Config> walk(problem(), share_); walk.exists(); walk.advance(problem(), share_)) {
      if (TL_SELDOM(walk.lap != lap)) start_lap(lap = walk.lap);
      const int stage = feed.wait_for(step, walk);
      float s[kCount];
      float d_p[kCount];
      products.find_scores(s, d_p, stage);
      const Weights<Config> weights = differentiate(s, d_p, walk, stage);
      products.add(gradients, weights, stage, step++, share_, walk);
      feed.release(stage);
    }
    products.finish(step);
    ptx::wait_for_copies();  // a thread's cp.async must not outlive it

    const Shape& shape = problem().shape;
    store(gradients.first, Config::kOwnsKeys ? problem().d_k : problem().d_q, shape.qk_dim,
          problem().scale());
    if constexpr (Config::kOwnsKeys) {
      store(gradients.second, problem().d_v, shape.v_dim, problem().scoring.dropper.gain);
    }
  }

 private:
  static constexpr int kCount = Config::kPassingRows / 2;
  static constexpr Side kOwn = Config::kOwnsKeys ? Side::keys : Side::queries;

  TL_DEVICE const BackwardProblem& problem() const { return params_.job.problem; }

  TL_DEVICE int32_t warp_position() const {
    return share_.own.begin + warp_ * kWarpRows % Config::kOwnRows;
  }
  TL_DEVICE int32_t position(int row) const { return warp_position() + lane_index() / 4 + 8 * row; }

  TL_DEVICE void fetch_own_terms() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!share_.is_met(problem().mask, position(row))) continue;
      own_terms_[row] =
          params_.job.terms[params_.job.row_index(share_.token(kOwn, position(row)), share_.head)];
    }
  }

  TL_DEVICE void start_lap(int lap) {
    meeting_[0] = share_.meeting(problem().mask, position(0), lap);
    meeting_[1] = share_.meeting(problem().mask, position(1), lap);
  }

  enum class Term : std::uint8_t { lse, delta };

  /// Calls `visit(i, term)` for each score, with its query's term.
  template <Term kTerm, class Visit>
  TL_DEVICE void with_terms(int stage, Visit visit) const {
    constexpr bool kIsDelta = kTerm == Term::delta;
    const auto& terms = shared_.terms[stage];
    const auto* pairs =
        reinterpret_cast<const Packet<float, 2>*>(kIsDelta ? terms.delta : terms.lse_log2);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto of_columns = Config::kOwnsKeys ? pairs[i + lane_index() % 4] : Packet<float, 2>{};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const RowTerms& own = own_terms_[j / 2];
        visit(i + j, Config::kOwnsKeys ? of_columns[j % 2] : kIsDelta ? own.delta : own.lse_log2);
      }
    }
  }

  /// P = exp(S - LSE), and dS = P (dP - delta)
  TL_DEVICE Weights<Config> differentiate(float (&s)[kCount], float (&d_p)[kCount],
                                          const Walk<Config>& walk, int stage) const {
    const Scoring& scoring = problem().scoring;
    uint32_t kept = 0;
    if (TL_SELDOM(scoring.dropper.is_on)) {
      kept = draw_kept(walk);
      drop_both_rows(d_p, kept);
    }
    with_terms<Term::delta>(stage, [&](int i, float delta) TL_LAMBDA {
      d_p[i] = d_p[i] * scoring.dropper.gain - delta;
    });

    ScoreTile scores(s, walk.position, meeting_);
    if (TL_SELDOM(!scoring.is_plain)) {
      scores.template multiply<0>(scoring.prescale);
      scores.template multiply<1>(scoring.prescale);
      if (scoring.is_capped) {
        scores.cap();
#pragma unroll
        for (int i = 0; i < kCount; ++i) d_p[i] *= 1 - s[i] * s[i];  // tanh's derivative
      }
      if (scoring.slopes.varies()) {
        const float slope =
            scoring.slope({.token = 0, .request = share_.request}, walk.q_head(problem(), share_));
        scores.template add_bias<0>(slope, position(0));
        scores.template add_bias<1>(slope, position(1));
      }
    }
    scores.mask();
    with_terms<Term::lse>(stage, [&](int i, float lse) TL_LAMBDA {
      s[i] = ptx::exp2(s[i] * scoring.unit.log2 - lse);
      d_p[i] *= s[i];
    });

    Weights<Config> weights;
    round_weights<T>(d_p, weights.d_s);
    if constexpr (Config::kOwnsKeys) {
      if (TL_SELDOM(scoring.dropper.is_on)) drop_both_rows(s, kept);
      round_weights<T>(s, weights.p);
    }
    return weights;
  }

  /// The lower row has the upper 16 bits.
  TL_DEVICE uint32_t draw_kept(const Walk<Config>& walk) const {
    const Dropper& dropper = problem().scoring.dropper;
    const int32_t q_head = walk.q_head(problem(), share_);
    if constexpr (Config::kOwnsKeys) {
      return kept_of_keys<Config::kPassingRows>(
          dropper, {share_.request, q_head, walk.position, warp_position()});
    } else {
      const auto of_row = [&](int row) TL_LAMBDA {
        return kept_of_query<Config::kPassingRows>(
            dropper, {share_.request, q_head, position(row), walk.position});
      };
      return of_row(0) | of_row(1) << 16;
    }
  }

  TL_DEVICE static void drop_both_rows(float (&values)[kCount], uint32_t kept) {
    drop<0>(values, kept);
    drop<1>(values, kept >> 16);
  }

  TL_DEVICE void store(float (&sums)[Config::kColumns / 2], const TokenArray& to, int dim,
                       float factor) const {
#pragma unroll
    for (int i = 0; i < Config::kColumns / 2; ++i) sums[i] *= factor;
    store_row<0>(sums, to, dim);
    store_row<1>(sums, to, dim);
  }

  template <int kRow>
  TL_DEVICE void store_row(const float (&sums)[Config::kColumns / 2], const TokenArray& to,
                           int dim) const {
    if (position(kRow) >= share_.own.end) return;
    const int first = Config::first_column(warp_ / kGroupWarps);
    T* row = to.at<T>(share_.token(kOwn, position(kRow)), share_.head) + first;
    write_row<kRow>(sums, row, dim - first, Packet<T, 2>::fits(row));
  }

  const Params& params_;
  typename Config::Memory& shared_;
  const Share<Config>& share_;
  int warp_;
  Range meeting_[2];
  RowTerms own_terms_[2];  ///< of own queries
};

template <class T, class Config>
__global__ void __launch_bounds__(kThreads, 1)
    pass_kernel(const __grid_constant__ typename Config::Params params) {
  const Share<Config> share(params);
  if (share.own.empty()) return;
  Pass<T, Config>(params, *static_cast<typename Config::Memory*>(ptx::dynamic_shared()), share)
      .run();
}

}  // namespace trunkline::cuda::gradient
