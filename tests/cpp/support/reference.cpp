#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "support/dropout.h"
#include "support/number.h"

namespace trunkline::test {
namespace {

// Relative to 1 + |LSE|. One key dropped from 20,000 moves the LSE by about this much.
constexpr double kLseTolerance = 5e-6;

/// One query head and the keys and values that it sees.
struct Row {
  const float* q = nullptr;
  std::vector<const float*> keys;
  std::vector<const float*> values;
  std::vector<double> biases;
  std::vector<int> dropped;  ///< places in `keys`
  Dims dims;
  double scale = 1;  ///< with those of q and K
  double softcap = 0;
  double sink_logit = kEmpty;
  double v_scale = 1;  ///< with dropout's gain
};

template <class Real>
struct State {
  std::vector<Real> out;
  Real lse;
  std::vector<Real> scores{};
};

/// An arithmetic says how the formula is rounded. This one rounds wherever PyTorch would write a
/// tensor of `dtype`, and sums in `Real`.
template <class RealType>
struct Plain {
  using Real = RealType;
  std::optional<DType> dtype{};

  Real store(Real x) const { return dtype ? round_to(*dtype, static_cast<float>(x)) : x; }

  /// Each addition waits for the one before, so several keys go side by side.
  std::vector<Real> dots(const Row& row) const {
    constexpr std::size_t kAtOnce = 8;
    std::vector<Real> all(row.keys.size());
    for (std::size_t first = 0; first < all.size(); first += kAtOnce) {
      const auto key = [&](std::size_t j) { return std::min(first + j, all.size() - 1); };
      std::array<const float*, kAtOnce> keys{};
      std::array<Real, kAtOnce> sums{};
      for (std::size_t j = 0; j < kAtOnce; ++j) keys[j] = row.keys[key(j)];
      for (int d = 0; d < row.dims.qk; ++d) {
#pragma GCC unroll 8
        for (std::size_t j = 0; j < kAtOnce; ++j) sums[j] += Real{row.q[d]} * keys[j][d];
      }
      for (std::size_t j = 0; j < kAtOnce; ++j) all[key(j)] = store(sums[j]);
    }
    return all;
  }

  void weigh(const Row& row, const std::vector<Real>& weights, Real sum,
             std::vector<Real>& out) const {
    for (std::size_t j = 0; j < weights.size(); ++j) {
      const Real p = store(weights[j] / sum);
      const float* value = row.values[j];
#pragma omp simd
      for (std::size_t d = 0; d < out.size(); ++d) out[d] += p * value[d];
    }
  }
};

/// Both factors of each product are FP8, and the sums of a tile keep about 14 bits.
struct Fp8TensorCores {
  using Real = float;
  static constexpr int kTileTokens = 128;
  static constexpr float kWeightUnit = 256;

  static float store(float x) { return x; }

  /// The last of 14 bits.
  static float unit_below(float size) {
    return std::ldexp(1.0F, std::ilogb(std::max(size, 0x1p-100F)) - 13);
  }

  /// Each step aligns 32 products and the sum so far to the largest of them.
  static float dot(const float* left, const float* right, int count) {
    constexpr int kStep = 32;
    float sum = 0;
    for (int first = 0; first < count; first += kStep) {
      const int end = std::min(first + kStep, count);
      float largest = std::abs(sum);
      for (int i = first; i < end; ++i) largest = std::max(largest, std::abs(left[i] * right[i]));
      const float unit = unit_below(largest);
      auto units = static_cast<int>(sum / unit);
      for (int i = first; i < end; ++i) units += static_cast<int>(left[i] * right[i] / unit);
      sum = static_cast<float>(units) * unit;
      sum -= std::fmod(sum, unit_below(std::abs(sum)));
    }
    return sum;
  }

  static std::vector<float> dots(const Row& row) {
    std::vector<float> all(row.keys.size());
    for (std::size_t j = 0; j < all.size(); ++j) all[j] = dot(row.q, row.keys[j], row.dims.qk);
    return all;
  }

  static void weigh(const Row& row, std::vector<float> weights, float sum,
                    std::vector<float>& out) {
    for (float& weight : weights) weight = round_to(kE4m3, weight * kWeightUnit);
    std::array<float, kTileTokens> column{};
    for (int first = 0; first < std::ssize(weights); first += kTileTokens) {
      const int count = std::min(kTileTokens, static_cast<int>(weights.size()) - first);
      for (int d = 0; d < row.dims.v; ++d) {
        for (int j = 0; j < count; ++j) column[j] = row.values[first + j][d];
        out[d] += dot(&weights[first], column.data(), count) / (kWeightUnit * sum);
      }
    }
  }
};

template <class Arithmetic, class Real = typename Arithmetic::Real>
State<Real> attend(const Row& row, const Arithmetic& in) {
  const auto sink = static_cast<Real>(row.sink_logit);
  const auto cap = static_cast<Real>(row.softcap);
  State<Real> state{std::vector<Real>(row.dims.v), sink};
  if (row.keys.empty()) return state;

  state.scores = in.dots(row);
  for (std::size_t j = 0; j < row.keys.size(); ++j) {
    Real score = in.store(state.scores[j] * static_cast<Real>(row.scale));
    if (cap > 0) score = in.store(cap * std::tanh(score / cap));
    state.scores[j] = in.store(score + static_cast<Real>(row.biases[j]));
  }
  std::vector<Real> weights = state.scores;
  const Real top = *std::ranges::max_element(weights);
  Real sum = 0;
  for (Real& weight : weights) sum += weight = std::exp(weight - top);
  const Real top_of_all = std::max(top, sink);
  const Real of_keys = sum * std::exp(top - top_of_all);
  const Real of_all = of_keys + std::exp(sink - top_of_all);
  state.lse = top_of_all + std::log(of_all);

  for (const int j : row.dropped) weights[j] = 0;
  in.weigh(row, weights, sum * (of_all / of_keys), state.out);
  for (Real& x : state.out) x *= static_cast<Real>(row.v_scale);
  return state;
}

double largest_error(const State<float>& plain, DType dtype, const State<double>& exact) {
  double error = 0;
  for (std::size_t d = 0; d < exact.out.size(); ++d) {
    error = std::max(error, std::abs(round_to(dtype, plain.out[d]) - exact.out[d]));
  }
  return error;
}

/// What the scores' errors do to the LSE if they have no luck in cancelling.
double lse_error(const State<float>& plain, const State<double>& exact) {
  double error = 0;
  for (std::size_t j = 0; j < exact.scores.size(); ++j) {
    error += std::exp(exact.scores[j] - exact.lse) * std::abs(plain.scores[j] - exact.scores[j]);
  }
  return error;
}

/// The rows of `left`, each followed by that of `right`.
std::vector<float> joined(const Array& left, const Array& right, int last_axis) {
  if (right.size(last_axis) == 0) return left.values();
  const std::vector<float> lefts = left.values();
  const std::vector<float> rights = right.values();
  std::vector<float> both;
  for (auto from_left = lefts.begin(), from_right = rights.begin(); from_left != lefts.end();
       from_left += left.size(last_axis), from_right += right.size(last_axis)) {
    both.insert(both.end(), from_left, from_left + left.size(last_axis));
    both.insert(both.end(), from_right, from_right + right.size(last_axis));
  }
  return both;
}

std::string mismatch(const char* array, std::int64_t token, std::int64_t head, double got,
                     double want, double tolerance) {
  std::ostringstream text;
  text.precision(9);
  text << array << " of token " << token << ", head " << head << " is " << got << ", not within "
       << tolerance << " of " << want;
  return text.str();
}

/// The values that attention reads, in row-major order.
class Values {
 public:
  explicit Values(const Scenario& scenario)
      : scenario_(scenario),
        q_(joined(scenario.used.q, scenario.used.q_rope, 2)),
        k_(joined(scenario.used.k_cache, scenario.used.k_rope_cache, 3)),
        v_(scenario.used.v_cache.values()) {}

  Row row(const QueryToken& query, int head, const std::vector<int>& positions) const {
    const Case& spec = scenario_.spec;
    const int kv_head = head / (spec.heads.q / spec.heads.kv);
    const auto [q_scale, k_scale, v_scale] = scenario_.scales(query.request, kv_head);
    const Array& sinks = scenario_.sink_logits;
    Row row;
    row.q = &q_[(std::int64_t{query.token} * spec.heads.q + head) * spec.dims.qk];
    row.dims = spec.dims;
    row.scale = spec.run.scale.value_or(1 / std::sqrt(spec.dims.qk)) * q_scale * k_scale;
    row.softcap = spec.run.softcap;
    row.sink_logit = sinks.exists() ? sinks.get({head}) : kEmpty;
    row.v_scale = v_scale / (1 - spec.run.dropout.probability);
    const double slope = scenario_.slope(query.request, head);
    row.keys.reserve(positions.size());
    row.values.reserve(positions.size());
    row.biases.reserve(positions.size());
    for (const int position : positions) {
      const Index at = scenario_.slot(query.request, position);
      const std::int64_t kv_row = (at[0] * scenario_.page_tokens + at[1]) * spec.heads.kv + kv_head;
      if (!is_kept(spec.run.dropout, {query.request, head, query.position, position})) {
        row.dropped.push_back(static_cast<int>(row.keys.size()));
      }
      row.keys.push_back(&k_[kv_row * spec.dims.qk]);
      row.values.push_back(&v_[kv_row * spec.dims.v]);
      row.biases.push_back(-slope * std::abs(query.position - position));
    }
    return row;
  }

 private:
  const Scenario& scenario_;
  std::vector<float> q_, k_, v_;
};

std::vector<int> seen_by(const QueryToken& query, const Scenario& scenario) {
  const Case& spec = scenario.spec;
  const Request& request = spec.requests[query.request];
  std::vector<int> seen = with_sinks(visible(request, query.number, spec.plan), spec.plan);
  if (!scenario.tree_mask.exists()) return seen;
  std::erase_if(seen, [&](int position) {
    const int node = position - request.position(0);
    return node >= 0 && scenario.tree_mask.get({query.token, node}) == 0;
  });
  return seen;
}

}  // namespace

bool uses_fp8_tensor_cores(const Case& spec, std::string_view kernel) {
  const int dim = std::max(spec.dims.qk, spec.dims.v);
  return kernel == "sm90" && spec.precision.value_or(kBf16).q == kE4m3 && !spec.dims.is_latent() &&
         dim > 64 && dim <= 128;
}

Reference::Reference(const Scenario& scenario, std::string_view kernel)
    : heads_(scenario.spec.heads.q),
      v_dim_(scenario.spec.dims.v),
      out_(scenario.q.size(0) * heads_ * v_dim_, 0),
      lse_(scenario.q.size(0) * heads_, kEmpty),
      out_tolerance_(scenario.q.size(0), 0) {
  const Case& spec = scenario.spec;
  const Values values(scenario);
  const DType dtype = spec.precision.value_or(kBf16).out();
  const DType out_dtype = spec.fp32_out ? DType::float32 : dtype;
  const double floor =
      spec.out_tolerance > 0 ? spec.out_tolerance : unit_roundoff(dtype) + kFp32Floor;

  for (const QueryToken& query : scenario.queries()) {
    const int token = query.token;
    const std::vector<int> seen =
        spec.out && spec.lse ? std::vector<int>{} : seen_by(query, scenario);
    double plain_error = 0;
    double largest = 0;
    for (int head = 0; head < heads_; ++head) {
      const Row row = values.row(query, head, seen);
      State exact = attend(row, Plain<double>{});
      double error =
          spec.out ? 0 : largest_error(attend(row, Plain<float>{dtype}), out_dtype, exact);
      if (uses_fp8_tensor_cores(spec, kernel)) {
        const State coarse = attend(row, Fp8TensorCores{});
        error += largest_error(coarse, DType::float32, exact);
        lse_allowance_ = std::max(lse_allowance_, 2 * lse_error(coarse, exact));
      }
      if (spec.lse) exact.lse = spec.lse(token, head);
      if (spec.out) {
        std::ranges::fill(exact.out, spec.out(token, head));
      } else {
        plain_error = std::max(plain_error, error);
      }
      for (const double x : exact.out) largest = std::max(largest, std::abs(x));
      std::ranges::copy(exact.out, out_.begin() + (token * heads_ + head) * v_dim_);
      lse_[token * heads_ + head] = exact.lse;
    }
    out_tolerance_[token] = 2 * plain_error + floor * largest;
  }
}

std::string Reference::first_fault(const Result& result, Range nan_tokens) const {
  if (!result.side_effect.empty()) return result.side_effect;
  const std::vector<float> out = result.out.values();
  const std::vector<float> lse = result.lse.values();
  for (std::int64_t row = 0; row < std::ssize(lse_); ++row) {
    const std::int64_t token = row / heads_;
    const bool is_spoilt = nan_tokens.begin <= token && token < nan_tokens.end;
    const auto near = [&](double got, double want, double tolerance) {
      if (is_spoilt) return std::isnan(got);
      return std::isinf(want) ? got == want : std::abs(got - want) <= tolerance;
    };
    const auto fault = [&](const char* array, double got, double want, double tolerance) {
      return mismatch(array, token, row % heads_, got, is_spoilt ? NAN : want, tolerance);
    };
    const double lse_tolerance = kLseTolerance * (1 + std::abs(lse_[row])) + lse_allowance_;
    if (!near(lse[row], lse_[row], lse_tolerance)) {
      return fault("lse", lse[row], lse_[row], lse_tolerance);
    }
    for (std::int64_t i = row * v_dim_; i < (row + 1) * v_dim_; ++i) {
      if (near(out[i], out_[i], out_tolerance_[token])) continue;
      return fault("out", out[i], out_[i], out_tolerance_[token]);
    }
  }
  if (!result.out.gaps_hold_poison()) return "a gap in out was written";
  if (!result.lse.gaps_hold_poison()) return "a gap in lse was written";
  return "";
}

}  // namespace trunkline::test
