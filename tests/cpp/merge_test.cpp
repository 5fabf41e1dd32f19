#include <cmath>

#include "fixture.h"
#include "support/number.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Merge);

Result merged(const Array& outs, const Array& lses, Device device,
              Layout layout = Layout::token_major) {
  Result result{Array(outs.dtype(), {outs.size(1), outs.size(2), outs.size(3)}, layout),
                Array(DType::float32, {outs.size(1), outs.size(2)}, layout)};
  merge(outs.on(device), lses.on(device), result.on(device));
  result.fetch();
  return result;
}

TEST_P(Merge, GivesTheStatesWorkedOutByHand) {
  struct State {
    double out, lse;
  };
  struct Example {
    std::vector<State> parts;
    State whole;
  };
  const Example examples[] = {
      {{}, {0, -INFINITY}},
      {{{0, -INFINITY}, {0, -INFINITY}}, {0, -INFINITY}},
      {{{NAN, -INFINITY}, {2, 1.5}}, {2, 1.5}},
      {{{2, 1.5}, {NAN, -INFINITY}}, {2, 1.5}},
      {{{NAN, INFINITY}, {2, 1.5}}, {2, 1.5}},
      {{{1, 0}, {5, std::log(3)}}, {4, std::log(4)}},
      {{{1, -90000}, {3, 90000}, {5, 0}}, {3, 90000}},
  };
  for (const auto& [parts, whole] : examples) {
    std::vector<double> outs;
    std::vector<double> lses;
    for (const State& part : parts) {
      outs.insert(outs.end(), 8, part.out);
      lses.push_back(part.lse);
    }
    const Result result =
        merged(Array::of(DType::float32, {std::ssize(parts), 1, 1, 8}, outs),
               Array::of(DType::float32, {std::ssize(parts), 1, 1}, lses), device());
    EXPECT_FLOAT_EQ(result.out.values().back(), static_cast<float>(whole.out));
    EXPECT_FLOAT_EQ(result.lse.values().back(), static_cast<float>(whole.lse));
  }
}

TEST_P(Merge, MatchesTheFormulaInEveryDtypeAndLayout) {
  const std::tuple<DType, Layout, int, int> forms[] = {
      {DType::bfloat16, Layout::token_major, 2, 128}, {DType::float16, Layout::head_major, 1, 8},
      {DType::float32, Layout::gapped, 40, 72},       {DType::bfloat16, Layout::reversed, 3, 256},
      {DType::float16, Layout::odd_strides, 7, 40},   {DType::float32, Layout::shifted, 2, 64}};
  for (const auto& [dtype, layout, parts, dim] : forms) {
    const Array outs = Array::normal(dtype, {parts, 5, 3, dim}, 1, layout);
    const Array lses = Array::normal(DType::float32, {parts, 5, 3}, 2, layout);
    const Result result = merged(outs, lses, device(), layout);
    EXPECT_TRUE(result.out.gaps_hold_poison() && result.lse.gaps_hold_poison());

    for (int element = 0; element < 5 * 3 * dim; ++element) {
      const int token = element / dim / 3;
      const int head = element / dim % 3;
      const int d = element % dim;
      double total = 0;
      double weighted = 0;
      for (int part = 0; part < parts; ++part) {
        const double weight = std::exp(lses.get({part, token, head}));
        total += weight;
        weighted += weight * outs.get({part, token, head, d});
      }
      const double out = weighted / total;
      ASSERT_NEAR(result.out.get({token, head, d}), out,
                  unit_roundoff(dtype) * std::abs(out) + 2e-6);
      ASSERT_NEAR(result.lse.get({token, head}), std::log(total), 2e-6);
    }
  }
}

TEST_P(Merge, TakesTransposedLses) {
  const Array outs = Array::normal(DType::float16, {2, 5, 8, 64}, 1);
  const Array transposed = Array::normal(DType::float32, {2, 8, 5}, 2).transposed(1, 2);
  const std::vector<float> values = transposed.values();
  const Array contiguous = Array::of(DType::float32, {2, 5, 8}, {values.begin(), values.end()});
  EXPECT_TRUE(merged(outs, transposed, device()).same_bits(merged(outs, contiguous, device())));
}

TEST_P(Merge, TakesNoTokens) {
  EXPECT_NO_THROW(
      merged(Array(DType::float16, {2, 0, 8, 64}), Array(DType::float32, {2, 0, 8}), device()));
}

TEST_P(Merge, RejectsArraysThatDisagree) {
  const Array outs = Array::normal(DType::float16, {2, 5, 8, 64}, 1);
  const Array lses = Array::normal(DType::float32, {2, 5, 8}, 2);
  const Array out(DType::float16, {5, 8, 64});
  const auto call = [](const Array& parts, const Array& part_lses, const Array& whole) {
    return [=] { merge(parts.on(device()), part_lses.on(device()), {whole.on(device())}); };
  };
  EXPECT_TRUE(rejects("lses", call(outs, lses.slice(0, 0, 1), out)));
  EXPECT_TRUE(rejects("lses", call(outs, Array(DType::float16, {2, 5, 8}), out)));
  EXPECT_TRUE(rejects("outs", call(Array(DType::int32, {2, 5, 8, 64}), lses, out)));
  EXPECT_TRUE(rejects("outs", call(outs.slice(3, 0, 32, 2), lses, out.slice(2, 0, 32))));
  EXPECT_TRUE(rejects("out", call(outs, lses, out.slice(0, 0, 4))));
  out.fetch();
  EXPECT_TRUE(out.bytes() == Bytes(out.bytes().size(), kPoison));
}

}  // namespace
}  // namespace trunkline::test
