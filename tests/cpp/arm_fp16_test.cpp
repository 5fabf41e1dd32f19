// The instruction set that sums q.k in fp16, against a bound that follows from its arithmetic.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>

#include "fixture.h"
#include "support/number.h"

namespace trunkline::test {
namespace {

constexpr const char* kIsa = "neonfp16";

class ArmFp16 : public testing::Test {
 protected:
  void SetUp() override {
    if (std::ranges::count(info().isas, kIsa) == 0) GTEST_SKIP() << "the CPU lacks FEAT_FP16";
    set_num_threads(1);
  }

  void TearDown() override { set_isa(""); }
};

struct Errors {
  double largest = 0;
  double squares = 0;
  double count = 0;

  void add(double error) {
    largest = std::max(largest, std::abs(error));
    squares += error * error;
    ++count;
  }

  double rms() const { return std::sqrt(squares / count); }
};

/// One query token over one KV head. If V is narrower than K, it is K's first columns.
struct Decode {
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;

  Decode(int heads, int tokens, int dim, int v_dim, DType dtype = DType::float16)
      : q(Array::normal(dtype, {1, heads, dim}, 1)),
        k(Array::normal(dtype, {1, tokens, 1, dim}, 2)),
        v(v_dim < dim ? k.slice(3, 0, v_dim) : Array::normal(dtype, {1, tokens, 1, dim}, 3)),
        out(DType::float32, {1, heads, v_dim}),
        lse(DType::float32, {1, heads}) {}

  std::vector<float> run(const char* isa, const PlanOptions& options = {}) const {
    set_isa(isa);
    const Device cpu = Device::cpu();
    paged_attention({q.on(cpu), k.on(cpu), v.on(cpu)}, {}, {out.on(cpu), lse.on(cpu)}, options);
    return out.values();
  }

  /// Compares the last run with fp64, adds the output's errors to `errors`, and expects the bound.
  ///
  /// A lane rounds at most 16 times, each by 2^-11 of a partial sum or, if that is subnormal, by
  /// 2^-25. Scores that are off by e at most move the LSE by e, and each weight by a factor e^2e.
  void check(Errors& errors) const {
    const auto dim = static_cast<int>(q.size(2));
    const auto v_dim = static_cast<int>(v.size(3));
    const double scale = 1 / std::sqrt(dim);
    const int roundings = std::min(dim / 8, 16);
    const double share = std::pow(1 + 0x1p-11, roundings) - 1 + kFp32;
    const std::vector<float> queries = q.values();
    const std::vector<float> keys = k.values();
    const std::vector<float> values = v.values();
    for (int head = 0; head < q.size(1); ++head) {
      std::vector<double> scores;
      double bound = 0;
      for (int token = 0; token < k.size(1); ++token) {
        double dot = 0;
        double size = 0;
        for (int d = 0; d < dim; ++d) {
          const double product = double{queries[head * dim + d]} * keys[token * dim + d];
          dot += product;
          size += std::abs(product);
        }
        scores.push_back(scale * dot);
        bound = std::max(bound, scale * (share * size + (1 + share) * dim * 0x1p-25));
      }
      const double top = std::ranges::max(scores);
      double total = 0;
      for (double& score : scores) total += score = std::exp(score - top);
      EXPECT_NEAR(lse.get({0, head}), top + std::log(total), bound + kFp32);
      for (int d = 0; d < v_dim; ++d) {
        double mean = 0;
        double size = 0;
        for (int token = 0; token < k.size(1); ++token) {
          mean += scores[token] / total * values[token * v_dim + d];
          size += scores[token] / total * std::abs(values[token * v_dim + d]);
        }
        ASSERT_NEAR(out.get({0, head, d}), mean, (std::expm1(2 * bound) + kFp32) * size);
        errors.add(out.get({0, head, d}) - mean);
      }
    }
  }

  static constexpr double kFp32 = 2e-6;  // for all that stays in fp32
};

// With one key the LSE is the score, so the bound is tried on single dot products too.
TEST_F(ArmFp16, StaysWithinItsBoundForEveryBlockOfRowsAndEveryWidth) {
  for (const int heads : {1, 2, 3, 7}) {
    for (const auto& [dim, v_dim] : {std::pair{8, 8}, {128, 128}, {136, 136}, {576, 512}}) {
      for (const int tokens : {1, 37}) {
        SCOPED_TRACE(testing::Message() << heads << " heads, dim " << dim << ", keys " << tokens);
        const Decode decode(heads, tokens, dim, v_dim);
        decode.run(kIsa);
        Errors errors;
        decode.check(errors);
      }
    }
  }
}

// In fp16, 2048 + 1 is 2048. So the ones in the first 128 dims are lost, and those beyond are not.
TEST_F(ArmFp16, SumsInFp16AndWidensEvery128Dims) {
  const Decode decode(1, 1, 256, 256);
  for (int d = 0; d < 256; ++d) {
    decode.q.set({0, 0, d}, 1);
    decode.k.set({0, 0, 0, d}, d < 8 ? 2048 : 1);
  }
  decode.run(kIsa);
  EXPECT_NEAR(decode.lse.get({0, 0}) * 16, 8 * 2048 + 128, 0.1);
  decode.run("neon");
  EXPECT_NEAR(decode.lse.get({0, 0}) * 16, 8 * 2048 + 248, 0.1);
}

// Lanes reach infinity, minus infinity, and both in one score. The other keys stay in range.
TEST_F(ArmFp16, ComputesAgainInFp32WhatOverflows) {
  for (const auto& [even, odd] : {std::pair{256, 256}, {-256, -256}, {60000, -60000}}) {
    for (const int heads : {1, 2, 4}) {
      const Decode decode(heads, 21, 136, 136);
      for (int d = 0; d < 136; ++d) {
        for (int head = 0; head < heads; ++head) decode.q.set({0, head, d}, 256);
        for (int token = 0; token < 21; ++token) {
          const bool overflows = even < 0 || token % 5 == 3;
          decode.k.set({0, token, 0, d}, !overflows ? 0 : d % 2 == 0 ? even : odd);
        }
      }
      EXPECT_EQ(decode.run(kIsa), decode.run("neon")) << even << ", " << heads << " heads";
    }
  }
}

TEST_F(ArmFp16, KeepsANanInKAndIgnoresOneThatIsMasked) {
  const Decode decode(2, 20, 64, 64);
  const PlanOptions window{.window = {10, 0}};
  const std::vector<float> clean = decode.run(kIsa, window);
  decode.k.set({0, 8, 0, 5}, std::numeric_limits<double>::quiet_NaN());
  EXPECT_EQ(decode.run(kIsa, window), clean);
  EXPECT_TRUE(std::isnan(decode.run(kIsa)[0]));
}

TEST_F(ArmFp16, LeavesAllElseInFp32) {
  const Decode bf16(4, 37, 64, 64, DType::bfloat16);
  EXPECT_EQ(bf16.run(kIsa), bf16.run("neon"));
  const Decode many_rows(32, 37, 64, 64);
  EXPECT_EQ(many_rows.run(kIsa), many_rows.run("neon"));
  Decode decode(4, 37, 64, 64);
  const PlanOptions invariant{.batch_invariant = true};
  EXPECT_EQ(decode.run(kIsa, invariant), decode.run("neon", invariant));
  decode.q = Array::normal(DType::float32, {1, 4, 64}, 1);
  EXPECT_EQ(decode.run(kIsa), decode.run("neon"));
}

// Prints the table in docs/local-inference.md.
TEST_F(ArmFp16, MeasuredError) {
  for (const auto& [dim, spread] : {std::pair{64, 1}, {128, 1}, {256, 1}, {128, 4}, {128, 16}}) {
    const Decode decode(8, 512, dim, dim);
    for (int i = 0; i < 8 * dim; ++i) {
      decode.q.set({0, i / dim, i % dim}, spread * decode.q.get({0, i / dim, i % dim}));
    }
    Errors fp32;
    Errors fp16;
    Errors rounding;
    for (const float x : decode.run("neon")) rounding.add(round_to(DType::float16, x) - x);
    decode.check(fp32);
    decode.run(kIsa);
    decode.check(fp16);
    std::printf("| %d | %d |", dim, spread);
    for (const Errors& each : {fp32, fp16, rounding}) {
      std::printf(" %.1e / %.1e |", each.rms(), each.largest);
    }
    std::printf("\n");
  }
}

}  // namespace
}  // namespace trunkline::test
