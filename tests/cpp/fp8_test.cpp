// Every FP8 value on its way into a cache and out of it.
#include <cmath>

#include "fixture.h"

namespace trunkline::test {
namespace {

ON_EVERY_KERNEL(Fp8);

constexpr int kLargest = 0x7E;

/// By the format's definition: a sign, 4 bits of exponent with a bias of 7, and 3 of fraction.
double value_of(int bits) {
  if ((bits & 0x7F) > kLargest) return NAN;
  const int exponent = bits >> 3 & 15;
  const double size =
      exponent == 0 ? std::ldexp(bits & 7, -9) : std::ldexp(8 + (bits & 7), exponent - 10);
  return (bits & 0x80) != 0 ? -size : size;
}

bool is_same(double got, double want) {
  return std::isnan(want) ? std::isnan(got)
                          : got == want && std::signbit(got) == std::signbit(want);
}

/// Appends `values` as K, and expects the cache to hold `wanted`.
void expect_stored(DType from, std::vector<double> values, DType to,
                   const std::vector<double>& wanted, Device device) {
  constexpr int kDim = 64;
  const std::int64_t heads = std::ssize(values) / kDim + 1;
  values.resize(heads * kDim);
  const Array k = Array::of(from, {1, heads, kDim}, values);
  const Array k_cache(to, {1, 1, heads, kDim});
  const Array v_cache = k_cache.clone();
  const Array slots = Array::of(DType::int32, {1}, {0});
  append(k.on(device), k.on(device), k_cache.on(device), v_cache.on(device), slots.on(device));
  k_cache.fetch();
  const std::vector<float> stored = k_cache.values();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    ASSERT_TRUE(is_same(stored[i], wanted[i]))
        << values[i] << " of dtype " << static_cast<int>(from) << " became " << stored[i]
        << ", not " << wanted[i];
  }
}

TEST_P(Fp8, AppendKeepsEveryValueOnTheWayInAndOut) {
  std::vector<double> values(256);
  for (int bits = 0; bits < 256; ++bits) values[bits] = value_of(bits);
  for (const DType other : {DType::float32, DType::bfloat16, DType::float16, kE4m3}) {
    expect_stored(other, values, kE4m3, values, device());
    expect_stored(kE4m3, values, other, values, device());
  }
}

TEST_P(Fp8, AppendRoundsToNearestWithTiesToEvenAndSaturates) {
  for (const DType from : {DType::float32, DType::bfloat16, DType::float16}) {
    std::vector<double> values;
    std::vector<double> wanted;
    const auto add = [&](double value, int bits) {
      values.insert(values.end(), {value, -value});
      wanted.insert(wanted.end(), {value_of(bits), -value_of(bits)});
    };
    for (int bits = 0; bits < kLargest; ++bits) {
      const double tie = (value_of(bits) + value_of(bits + 1)) / 2;
      const double step = std::ldexp(2 * unit_roundoff(from), std::ilogb(tie));
      add(tie - step, bits);
      add(tie, bits + bits % 2);
      add(tie + step, bits + 1);
    }
    for (const double large : {450.0, 464.0, 466.0, 480.0, 512.0, 60000.0, 1e38, double{INFINITY}})
      add(large, kLargest);
    for (const double tiny : {0x1p-11, 0x1p-24, 0x1p-130}) add(tiny, 0);
    expect_stored(from, values, kE4m3, wanted, device());
  }
}

/// Each request has one key, so its output is that V. Head h of q picks a column of K, which is
/// then the LSE. Request r holds the values from 16 r on, and a 0 for each NaN.
class Readback {
 public:
  static constexpr int kRequests = 16;

  Readback(Precision precision, Dims dims, int queries)
      : scenario_({.requests = with_queries({queries}, copies(kRequests + 2, 1)),
                   .heads = {16, 1},
                   .dims = dims,
                   .plan = {.causal = false},
                   .run = {.scale = 1},
                   .precision = precision,
                   .data = {always(0), always(0), always(0)}}) {
    for (int request = 0; request < kRequests; ++request) {
      for (const Array& cache : {scenario_.k_cache, scenario_.v_cache}) {
        for (int d = 0; d < cache.size(3); ++d)
          cache.set({page(request), 0, 0, d}, held(request, d));
      }
      for (int token = request * queries; token < (request + 1) * queries; ++token) {
        for (int head = 0; head < 16; ++head)
          scenario_.q.set({token, head, (16 * request + head) % dims.qk}, 1);
      }
    }
    scenario_.k_cache.set({page(kRequests), 0, 0, 3}, NAN);
    scenario_.v_cache.set({page(kRequests + 1), 0, 0, 3}, NAN);
  }

  void check(Device device) const {
    const Result result = scenario_.run(device);
    for (const QueryToken& query : scenario_.queries()) {
      for (int head = 0; head < 16; ++head) {
        const std::vector<float> out = result.out.row({query.token, head});
        if (query.request >= kRequests) {
          ASSERT_TRUE(std::isnan(out[3])) << "NaN in " << (query.request == kRequests ? "K" : "V");
          continue;
        }
        const double k = held(query.request, head);
        ASSERT_NEAR(result.lse.get({query.token, head}), k, 1e-6 * (1 + std::abs(k)));
        for (int d = 0; d < std::ssize(out); ++d) {
          if (out[d] != held(query.request, d))
            FAIL() << held(query.request, d) << " in V became " << out[d];
        }
      }
    }
  }

 private:
  static double held(int request, int column) {
    const double value = value_of(16 * request + column % 16);
    return std::isnan(value) ? 0 : value;
  }

  std::int64_t page(int request) const { return scenario_.slot(request, 0)[0]; }

  Scenario scenario_;
};

TEST_P(Fp8, AttentionReadsEveryValueExactlyInEachLoop) {
  for (const Precision precision : kFp8Precisions) {
    if (!GetParam().supports(precision)) continue;
    for (const auto& [dims, queries] : {std::pair{Dims{32}, 1},
                                        {{32}, 3},
                                        {{80}, 1},
                                        {{80}, 3},
                                        {{272, 256, Cache::latent}, 1}}) {
      SCOPED_TRACE(testing::Message()
                   << precision.name << ", dim " << dims.qk << ", " << queries << " queries");
      Readback(precision, dims, queries).check(device());
    }
  }
}

}  // namespace
}  // namespace trunkline::test
