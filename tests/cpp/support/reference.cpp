#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>

#include "support/number.h"

namespace trunkline::test {
namespace {

// fp32 sums and exponentials cost a few roundings, which vanish beside one 16-bit rounding.
constexpr double kFp32Floor = 1e-6;
// Relative to 1 + |LSE|. One key dropped from 20,000 moves the LSE by about this much.
constexpr double kLseTolerance = 5e-6;

/// One query head and the keys and values that it sees.
struct Row {
  const float* q = nullptr;
  std::vector<const float*> keys;
  std::vector<const float*> values;
};

template <class Real>
struct State {
  std::vector<Real> out;
  Real lse;
};

/// Sums are in `Real`. `store` is applied wherever PyTorch would write a tensor.
template <class Real, class Store>
State<Real> attend(const Row& row, Dims dims, Real scale, Store store) {
  State<Real> state{std::vector<Real>(dims.v), -std::numeric_limits<Real>::infinity()};
  if (row.keys.empty()) return state;

  std::vector<Real> weights;
  for (const float* key : row.keys) {
    Real dot = 0;
    for (int d = 0; d < dims.qk; ++d) dot += Real{row.q[d]} * key[d];
    weights.push_back(store(store(dot) * scale));
  }
  const Real top = *std::ranges::max_element(weights);
  Real sum = 0;
  for (Real& weight : weights) sum += weight = std::exp(weight - top);
  state.lse = top + std::log(sum);

  for (std::size_t j = 0; j < weights.size(); ++j) {
    const Real p = store(weights[j] / sum);
    const float* value = row.values[j];
    for (int d = 0; d < dims.v; ++d) state.out[d] += p * value[d];
  }
  return state;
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

}  // namespace

Reference::Reference(const Scenario& scenario)
    : heads_(scenario.spec.heads.q), v_dim_(scenario.spec.dims.v) {
  const Case& spec = scenario.spec;
  const std::vector<float> q = joined(scenario.q, scenario.q_rope, 2);
  const std::vector<float> k = joined(scenario.k_cache, scenario.k_rope_cache, 3);
  const std::vector<float> v = scenario.v_cache.values();
  const double scale = spec.run.scale.value_or(1 / std::sqrt(spec.dims.qk));
  const DType dtype = scenario.q.dtype();
  const DType out_dtype = spec.fp32_out ? DType::float32 : dtype;

  const auto gather = [&](const Request& request, Range range, int token, int head) {
    Row row;
    row.q = &q[(token * heads_ + head) * spec.dims.qk];
    for (int position = range.begin; position < range.end; ++position) {
      const std::int64_t page = request.pages[position / spec.page_size];
      const std::int64_t slot = page * spec.page_size + position % spec.page_size;
      const std::int64_t kv_row = slot * spec.heads.kv + head / (spec.heads.q / spec.heads.kv);
      row.keys.push_back(&k[kv_row * spec.dims.qk]);
      row.values.push_back(&v[kv_row * spec.dims.v]);
    }
    return row;
  };

  for (const Request& request : spec.requests) {
    for (int query = 0; query < request.queries; ++query) {
      const int token = static_cast<int>(out_tolerance_.size());
      double plain_error = 0;
      double largest = 0;
      for (int head = 0; head < heads_; ++head) {
        const bool is_stated = spec.out && spec.lse;
        const Range seen = is_stated ? Range{} : visible(request, query, spec.plan);
        const Row row = gather(request, seen, token, head);
        State exact = attend(row, spec.dims, scale, [](double x) { return x; });
        if (spec.lse) exact.lse = spec.lse(token, head);
        if (spec.out) {
          std::ranges::fill(exact.out, spec.out(token, head));
        } else {
          const State plain = attend(row, spec.dims, static_cast<float>(scale),
                                     [&](float x) { return round_to(dtype, x); });
          for (int d = 0; d < v_dim_; ++d) {
            const double error = std::abs(round_to(out_dtype, plain.out[d]) - exact.out[d]);
            plain_error = std::max(plain_error, error);
          }
        }
        for (const double x : exact.out) largest = std::max(largest, std::abs(x));
        out_.insert(out_.end(), exact.out.begin(), exact.out.end());
        lse_.push_back(exact.lse);
      }
      out_tolerance_.push_back(2 * plain_error + (unit_roundoff(dtype) + kFp32Floor) * largest);
    }
  }

  const std::int64_t padded_tokens = scenario.q.size(0);
  out_.resize(padded_tokens * heads_ * v_dim_, 0);
  lse_.resize(padded_tokens * heads_, -std::numeric_limits<double>::infinity());
  out_tolerance_.resize(padded_tokens, 0);
}

std::string Reference::first_fault(const Result& result, Range nan_tokens) const {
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
    const double lse_tolerance = kLseTolerance * (1 + std::abs(lse_[row]));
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
