#include "support/calculus.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/dropout.h"

namespace trunkline::test {
namespace {

constexpr double kFp32Noise = 0x1p-22;  // a few roundings
constexpr int kStep = 8;                // divides every head dim, and lets the loops be vectorised

template <class Real>
struct Matrix {
  Matrix(const Numbers& numbers, int columns) : all(numbers.begin(), numbers.end()), dim(columns) {}

  const Real* operator[](std::int64_t row) const { return &all[row * dim]; }

  Real dot(std::int64_t row, const Real* other) const {
    std::array<Real, kStep> sums{};
    for (const Real* own = (*this)[row]; own != (*this)[row] + dim; own += kStep, other += kStep) {
      for (int i = 0; i < kStep; ++i) sums[i] += own[i] * other[i];
    }
    return std::accumulate(sums.begin(), sums.end(), Real{0});
  }

  void add(std::int64_t row, Real factor, const Real* __restrict other) {
    Real* __restrict own = &all[row * dim];
    for (int first = 0; first < dim; first += kStep) {
      for (int i = 0; i < kStep; ++i) own[first + i] += factor * other[first + i];
    }
  }

  Matrix zeros() const { return {Numbers(all.size()), dim}; }

  /// The root mean square of each row.
  Numbers sizes() const {
    Numbers each(all.size() / dim);
    for (std::size_t row = 0; row < each.size(); ++row) {
      each[row] = std::sqrt(dot(row, (*this)[row]) / dim);
    }
    return each;
  }

  std::vector<Real> all;
  int dim;
};

/// One query head's softmax.
template <class Real>
struct Softmax {
  struct Key {
    std::int64_t index;  ///< of its rows in K and V
    Real weight;
    Real slope;  ///< of the cap
    Real gain;   ///< of dropout: 0 if it drops the weight
  };

  std::int64_t index;  ///< of its rows in q and the output
  int head;
  std::vector<Key> keys{};
  Real sink_weight = 0;
  Real lse = kEmpty;
};

template <class Real>
class Attention {
 public:
  Attention(const Scenario& scenario, const Variables& at, std::optional<DType> rounding)
      : q(at[kOfQ], scenario.spec.dims.qk),
        k(at[kOfK], scenario.spec.dims.qk),
        v(at[kOfV], scenario.spec.dims.v),
        scale(scenario.spec.run.scale.value_or(1 / std::sqrt(q.dim))),
        scenario_(scenario),
        sinks_(at[kOfSinks]),
        rounding_(rounding) {}

  Real store(Real x) const { return rounding_ ? round_to(*rounding_, static_cast<float>(x)) : x; }

  /// Leaves out those that have neither a key nor a sink.
  template <class Visit>
  void for_each_row(Visit visit) const {
    const Case& spec = scenario_.spec;
    for (const QueryToken& query : scenario_.queries()) {
      const std::vector<int> seen =
          with_sinks(visible(spec.requests[query.request], query.number, spec.plan), spec.plan);
      for (int head = 0; head < spec.heads.q; ++head) {
        if (const Softmax<Real> row = weigh(query, head, seen); row.lse != kEmpty) visit(row);
      }
    }
  }

  const Matrix<Real> q, k, v;
  const Real scale;

 private:
  Softmax<Real> weigh(const QueryToken& query, int head, const std::vector<int>& seen) const {
    const Case& spec = scenario_.spec;
    const auto cap = static_cast<Real>(spec.run.softcap);
    const auto alibi = static_cast<Real>(scenario_.slope(query.request, head));
    const auto gain = static_cast<Real>(1 / (1 - spec.run.dropout.probability));
    const auto sink = static_cast<Real>(sinks_.empty() ? kEmpty : sinks_[head]);
    Softmax<Real> row{std::int64_t{query.token} * spec.heads.q + head, head};
    row.keys.reserve(seen.size());
    Real top = sink;
    for (const int position : seen) {
      const Index slot = scenario_.slot(query.request, position);
      const std::int64_t token = slot[0] * scenario_.page_tokens + slot[1];
      const std::int64_t key = token * spec.heads.kv + head / (spec.heads.q / spec.heads.kv);
      Real score = store(store(q.dot(row.index, k[key])) * scale);
      const Real capped = cap > 0 ? std::tanh(score / cap) : 0;
      if (cap > 0) score = store(cap * capped);
      score = store(score - alibi * std::abs(query.position - position));
      top = std::max(top, score);
      const bool stays = is_kept(spec.run.dropout, {query.request, head, query.position, position});
      row.keys.push_back({key, score, 1 - capped * capped, stays ? gain : 0});
    }
    if (top == kEmpty) return row;

    Real sum = std::exp(sink - top);
    for (auto& key : row.keys) sum += key.weight = std::exp(key.weight - top);
    for (auto& key : row.keys) key.weight = store(key.weight / sum);
    row.sink_weight = store(std::exp(sink - top) / sum);
    row.lse = top + std::log(sum);
    return row;
  }

  const Scenario& scenario_;
  const Numbers sinks_;
  const std::optional<DType> rounding_;
};

double square(double x) { return x * x; }

template <class Real>
Derivative chain_rule(const Scenario& scenario, const Numbers& given_out, const Outcome& upstream,
                      std::optional<DType> rounding) {
  const Variables at = variables_of(scenario);
  const Attention<Real> in(scenario, at, rounding);
  const Matrix<Real> out(given_out, in.v.dim);
  const Matrix<Real> d_out(upstream.out, in.v.dim);
  Matrix<Real> d_q = in.q.zeros();
  Matrix<Real> d_k = in.k.zeros();
  Matrix<Real> d_v = in.v.zeros();
  std::vector<Real> d_sinks(scenario.spec.heads.q);

  const Numbers q_sizes = in.q.sizes();
  const Numbers k_sizes = in.k.sizes();
  const Numbers v_sizes = in.v.sizes();
  const Numbers out_sizes = out.sizes();
  const Numbers d_out_sizes = d_out.sizes();
  const double underflow = scenario.q.dtype() == DType::float16 ? 0x1p-25 : 0x1p-100;
  Variables noise{Numbers(q_sizes.size()), Numbers(k_sizes.size()), Numbers(v_sizes.size()),
                  Numbers(d_sinks.size())};

  in.for_each_row([&](const Softmax<Real>& row) {
    const std::int64_t i = row.index;
    const Real delta = d_out.dot(i, out[i]) - static_cast<Real>(upstream.lse[i]);
    // A weight is as uncertain as its exponent, and a dot product as its factors' lengths.
    const double of_weight = kFp32Noise * (1 + std::abs(row.lse));
    const double of_dot = kFp32Noise * d_out_sizes[i] * d_out.dim;
    d_sinks[row.head] -= row.sink_weight * delta;
    noise[kOfSinks][row.head] +=
        square(row.sink_weight * (of_weight * std::abs(delta) + of_dot * out_sizes[i]));

    for (const auto& [j, weight, slope, gain] : row.keys) {
      const Real d_weight = in.store(d_out.dot(i, in.v[j]) * gain);
      const Real d_dot = in.store(in.store(weight * (d_weight - delta)) * slope * in.scale);
      d_v.add(j, in.store(weight * gain), d_out[i]);
      d_q.add(i, d_dot, in.k[j]);
      d_k.add(j, d_dot, in.q[i]);

      const double of_score =
          weight * (of_weight * std::abs(d_weight - delta) + of_dot * v_sizes[j] * gain);
      noise[kOfQ][i] += square((of_score + underflow) * in.scale * k_sizes[j]);
      noise[kOfK][j] += square((of_score + underflow) * in.scale * q_sizes[i]);
      noise[kOfV][j] += square((of_weight * weight + underflow) * gain * d_out_sizes[i]);
    }
  });

  d_sinks.resize(at[kOfSinks].size());
  const auto stored = [&](const std::vector<Real>& sums) {
    Numbers numbers(sums.size());
    std::ranges::transform(sums, numbers.begin(), [&](Real x) { return in.store(x); });
    return numbers;
  };
  return {{stored(d_q.all), stored(d_k.all), stored(d_v.all), stored(d_sinks)}, noise};
}

}  // namespace

Numbers numbers_of(const Array& array) {
  if (!array.exists()) return {};
  const std::vector<float> values = array.values();
  return {values.begin(), values.end()};
}

Variables variables_of(const Scenario& scenario) {
  return {numbers_of(scenario.q), numbers_of(scenario.k_cache), numbers_of(scenario.v_cache),
          numbers_of(scenario.sink_logits)};
}

Outcome attend(const Scenario& scenario, const Variables& at) {
  const Attention<double> in(scenario, at, std::nullopt);
  Numbers lse(scenario.q.size(0) * scenario.q.size(1), kEmpty);
  Matrix<double> out(Numbers(lse.size() * in.v.dim), in.v.dim);
  in.for_each_row([&](const Softmax<double>& row) {
    lse[row.index] = row.lse;
    for (const auto& key : row.keys) out.add(row.index, key.weight * key.gain, in.v[key.index]);
  });
  return {out.all, lse};
}

void unround_lone_rows(const Scenario& scenario, Numbers& out) {
  if (scenario.sink_logits.exists()) return;
  const Attention<double> in(scenario, variables_of(scenario), std::nullopt);
  in.for_each_row([&](const Softmax<double>& row) {
    if (row.keys.size() != 1) return;
    const auto& key = row.keys[0];
    for (int i = 0; i < in.v.dim; ++i)
      out[row.index * in.v.dim + i] = key.gain * in.v[key.index][i];
  });
}

Derivative differentiate(const Scenario& scenario, const Numbers& out, const Outcome& upstream,
                         bool is_plain) {
  return is_plain ? chain_rule<float>(scenario, out, upstream, scenario.q.dtype())
                  : chain_rule<double>(scenario, out, upstream, std::nullopt);
}

}  // namespace trunkline::test
