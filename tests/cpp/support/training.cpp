#include "support/training.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <sstream>

namespace trunkline::test {
namespace {

constexpr double kDeviations = 4;  // of the noise
constexpr std::array kNames{"d_q", "d_k", "d_v", "d_sink_logits"};

template <class Visit>
void for_each_row(const Result& result, Visit visit) {
  for (std::int64_t token = 0, row = 0; token < result.lse.size(0); ++token) {
    for (std::int64_t head = 0; head < result.lse.size(1); ++head) visit(token, head, row++);
  }
}

Result rounded_outcome(const Scenario& scenario) {
  const Outcome exact = attend(scenario, variables_of(scenario));
  Result result = scenario.blank_result();
  const int dim = scenario.spec.dims.v;
  for_each_row(result, [&](std::int64_t token, std::int64_t head, std::int64_t row) {
    result.lse.set({token, head}, exact.lse[row]);
    for (int d = 0; d < dim; ++d) result.out.set({token, head, d}, exact.out[row * dim + d]);
  });
  return result;
}

}  // namespace

Gradients Derived::on(Device device) const {
  const auto& [d_q, d_k, d_v, d_sinks] = arrays;
  return {d_q.on(device), d_k.on(device), d_v.on(device),
          d_sinks.size(0) > 0 ? std::optional(d_sinks.on(device)) : std::nullopt};
}

const Derived& Derived::fetch() const {
  for (const Array& array : arrays) array.fetch();
  return *this;
}

bool Derived::same_bits(const Derived& other) const {
  return std::ranges::equal(arrays, other.arrays, {}, &Array::bytes, &Array::bytes);
}

Training::Training(const Case& spec, Loss of)
    : scenario(spec), forward(rounded_outcome(scenario)), loss(of) {
  draw_upstream();
}

Training::Training(Scenario inputs, Result outputs, Loss of)
    : scenario(std::move(inputs)), forward(std::move(outputs)), loss(of) {
  draw_upstream();
}

void Training::draw_upstream() const {
  std::mt19937 random(~scenario.spec.seed);
  std::normal_distribution<float> normal;
  for_each_row(forward, [&](std::int64_t token, std::int64_t head, std::int64_t /*row*/) {
    if (std::isinf(forward.lse.get({token, head}))) return;
    d_forward.lse.set({token, head}, loss == Loss::output ? 0 : normal(random));
    for (int d = 0; d < scenario.spec.dims.v; ++d) {
      d_forward.out.set({token, head, d}, loss == Loss::lse ? 0 : normal(random));
    }
  });
}

Upstream Training::upstream(Device device) const {
  return {forward.out.on(device), forward.lse.on(device), d_forward.out.on(device),
          loss == Loss::output ? std::nullopt : std::optional<View>(d_forward.lse.on(device))};
}

Derived Training::blank() const {
  const Case& spec = scenario.spec;
  const auto [heads, kv_heads] = spec.heads;
  const DType dtype = scenario.q.dtype();
  const std::int64_t pages = scenario.k_cache.size(0);
  const std::int64_t tokens = pages * scenario.page_tokens;
  const bool is_dense = spec.keys == Keys::dense;
  const auto like_keys = [&](int count, int dim, Layout layout) {
    return Array::of_tokens(dtype, {tokens, count, dim}, layout, pages,
                            is_dense ? std::optional(scenario.page_tokens) : std::nullopt);
  };
  Derived derived{
      {scenario.token_array(dtype, {heads, spec.dims.qk}, spec.layout),
       like_keys(kv_heads, spec.dims.qk, spec.layout),
       like_keys(kv_heads, spec.dims.v, spec.v_layout.value_or(spec.layout)),
       Array(spec.scoring.sink_dtype, {scenario.sink_logits.exists() ? heads : 0}, spec.layout)}};
  auto& [d_q, d_k, d_v, d_sinks] = derived.arrays;
  if (spec.layout == Layout::interleaved) {
    const Array pool =
        like_keys(heads + 2 * kv_heads, std::max(spec.dims.qk, spec.dims.v), spec.layout);
    if (d_q.size(0) == tokens && spec.sequences == is_dense) {
      d_q = pool.slice(1, 0, heads).slice(2, 0, spec.dims.qk);
    }
    d_k = pool.slice(1, heads, kv_heads).slice(2, 0, spec.dims.qk);
    d_v = pool.slice(1, heads + kv_heads, kv_heads).slice(2, 0, spec.dims.v);
  } else if (spec.layout == Layout::fused) {
    const Array pool = like_keys(kv_heads, spec.dims.qk + spec.dims.v, spec.layout);
    d_k = pool.slice(2, 0, spec.dims.qk);
    d_v = pool.slice(2, spec.dims.qk, spec.dims.v);
  }
  return derived;
}

Derived Training::run(Device device, const BackwardOptions& options) const {
  BackwardCall call(*this, device);
  call.options = options;
  call();
  return call.derived.fetch();
}

bool Training::spared_gaps(const Derived& derived) const {
  const Derived gaps = blank();
  for (std::size_t i = 0; i < gaps.arrays.size(); ++i) gaps.arrays[i].assign(derived.arrays[i]);
  for (const Array& array : gaps.arrays) array.poison();
  return gaps.same_bits(blank());
}

GradientReference::GradientReference(const Training& training, Device device)
    : training_(training) {
  Numbers out = numbers_of(training.forward.out);
  // Without dropout, such an output is a row of V, and was not rounded.
  if (device.is_cpu() && training.scenario.spec.run.dropout.probability > 0)
    unround_lone_rows(training.scenario, out);
  const Outcome upstream{numbers_of(training.d_forward.out), numbers_of(training.d_forward.lse)};
  const Derivative exact = differentiate(training.scenario, out, upstream);
  const Variables plain = differentiate(training.scenario, out, upstream, true).gradients;
  exact_ = exact.gradients;

  const Derived like = training.blank();
  for (std::size_t of = 0; of < exact_.size(); ++of) {
    const std::int64_t tokens = like.arrays[of].size(0);
    const DType dtype = like.arrays[of].dtype();
    const auto largest_of = [&](std::int64_t token, const Numbers& all, auto size_at) {
      const std::int64_t each = std::ssize(all) / tokens;
      double largest = 0;
      for (std::int64_t i = token * each; i < (token + 1) * each; ++i) {
        largest = std::max(largest, std::abs(size_at(i)));
      }
      return largest;
    };
    const Numbers& want = exact_[of];
    const Numbers& noise = exact.noise[of];
    for (std::int64_t token = 0; token < tokens; ++token) {
      const double error = largest_of(token, want, [&](auto i) { return plain[of][i] - want[i]; });
      const double size = largest_of(token, want, [&](auto i) { return want[i]; });
      const double variance = largest_of(token, noise, [&](auto i) { return noise[i]; });
      const double subnormal = dtype == DType::float16 && size > 0 ? 0x1p-25 : 0;
      tolerances_[of].push_back(2 * error + (2 * unit_roundoff(dtype) + kFp32Floor) * size +
                                kDeviations * std::sqrt(variance) + subnormal);
    }
  }
}

std::string GradientReference::first_fault(const Derived& derived) const {
  for (std::size_t of = 0; of < exact_.size(); ++of) {
    const std::vector<float> got = derived.arrays[of].values();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const std::size_t each = got.size() / tolerances_[of].size();
      const double tolerance = tolerances_[of][i / each];
      if (std::abs(got[i] - exact_[of][i]) <= tolerance) continue;
      std::ostringstream text;
      text.precision(9);
      text << kNames.at(of) << " of token " << i / each << ", element " << i % each << " is "
           << got[i] << ", not within " << tolerance << " of " << exact_[of][i];
      return text.str();
    }
  }
  return training_.spared_gaps(derived) ? "" : "a gap between the gradients' rows was written";
}

}  // namespace trunkline::test
