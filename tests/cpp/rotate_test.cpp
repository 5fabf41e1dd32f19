#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Rotate);

void rotate_into(const Array& out, const Array& x, const RotaryTables& rotary, Device device) {
  rotate(x.on(device), rotary.on(device), out.on(device));
  out.fetch();
}

/// Six tokens, as two sequences if `seq` is given.
struct Turn {
  Turn(DType dtype, int dim, int rotary_dim, bool interleaved, Layout layout = Layout::token_major,
       std::optional<int> seq = {})
      : x(Array::of_tokens(dtype, {6, 3, dim}, layout, 2, seq)),
        out(x.clone()),
        expected(x.clone()),
        rotary(11, rotary_dim, interleaved, dtype == kE4m3 ? DType::float32 : dtype, layout) {
    rotary.positions = Array::of_tokens(DType::int64, {6}, layout, 2, seq);
    const Array values = Array::normal(DType::float16, {6, 3, dim}, 0);
    for (int token = 0; token < 6; ++token) {
      const int position = 10 - 2 * token;
      rotary.positions.set({token}, position);
      for (int head = 0; head < 3; ++head) {
        x.set_row({token, head}, values.row({token, head}));
        expected.set_row({token, head}, rotary.turned(x.row({token, head}), position));
      }
    }
  }

  Array x, out, expected;
  RotaryTables rotary;
};

TEST_P(Rotate, TurnsThePairsThatItsPairingNames) {
  const Array x = Array::of(DType::float32, {1, 1, 5}, {1, 2, 3, 4, 5});
  const Array out(DType::float32, {1, 1, 5});
  RotaryTables rotary;
  rotary.cos = Array::of(DType::float32, {1, 2}, {0, 1 + 0x1p-20});
  rotary.sin = Array::of(DType::float32, {1, 2}, {1, 0});
  rotary.positions = Array::of(DType::int32, {1}, {0});
  rotate_into(out, x, rotary, device());
  EXPECT_EQ(out.values(), (std::vector<float>{-3, 2 + 0x2p-20, 1, 4 + 0x4p-20, 5}));
  rotary.interleaved = true;
  rotate_into(out, x, rotary, device());
  EXPECT_EQ(out.values(), (std::vector<float>{-2, 1, 3 + 0x3p-20, 4 + 0x4p-20, 5}));
}

TEST_P(Rotate, InEveryDtypeAndWidthAndInPlace) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32, kE4m3}) {
    for (const auto [dim, rotary_dim] : {std::array{128, 128}, {128, 64}, {75, 18}, {576, 512}}) {
      for (const bool interleaved : {false, true}) {
        SCOPED_TRACE(testing::Message()
                     << static_cast<int>(dtype) << ", " << rotary_dim << ", " << interleaved);
        const Turn turn(dtype, dim, rotary_dim, interleaved);
        for (const Array& out : {turn.out, turn.x}) {
          rotate_into(out, turn.x, turn.rotary, device());
          EXPECT_TRUE(out.bytes() == turn.expected.bytes());
        }
      }
    }
  }
}

TEST_P(Rotate, InEveryLayoutOfTokensOrSequences) {
  for (int layout = 0; layout <= static_cast<int>(Layout::odd_strides); ++layout) {
    for (const std::optional<int> seq : {std::optional<int>{}, {3}}) {
      const Turn turn(DType::bfloat16, 40, 32, layout % 2 == 0, Layout(layout), seq);
      rotate_into(turn.out, turn.x, turn.rotary, device());
      EXPECT_TRUE(turn.out.bytes() == turn.expected.bytes()) << "layout " << layout;
    }
  }
}

TEST_P(Rotate, APositionOutsideTheTablesIsAnErrorOrNan) {
  for (const double position : {11.0, -1.0, 0x1p32 + 1}) {
    const Turn turn(DType::bfloat16, 16, 16, false);
    turn.rotary.positions.set({5}, position);
    const auto call = [&] { rotate_into(turn.out, turn.x, turn.rotary, device()); };
    if (device().is_cpu()) {
      EXPECT_TRUE(rejects("rotary_cos", call));
      EXPECT_TRUE(turn.out.bytes() == Bytes(turn.out.bytes().size(), kPoison));
      continue;
    }
    turn.out.assign(turn.x);
    call();
    EXPECT_EQ(turn.out.slice(0, 0, 5).values(), turn.expected.slice(0, 0, 5).values());
    EXPECT_TRUE(std::ranges::all_of(turn.out.slice(0, 5, 1).values(),
                                    [](float x) { return std::isnan(x); }));
  }
}

TEST_P(Rotate, RejectsArraysThatDisagree) {
  const Turn turn(DType::bfloat16, 32, 16, false);
  const auto with = [&](const Array& x, const Array& out, const RotaryTables& rotary) {
    return [=] { rotate_into(out, x, rotary, device()); };
  };
  const auto& [x, out, expected, rotary] = turn;
  EXPECT_TRUE(rejects("positions", with(x, out, {11, 16, false})));
  EXPECT_TRUE(rejects("positions", with(x.slice(0, 0, 5), out.slice(0, 0, 5), rotary)));
  EXPECT_TRUE(rejects("rotary_cos", with(x.slice(2, 0, 8), out.slice(2, 0, 8), rotary)));
  EXPECT_TRUE(rejects("x", with(Array(DType::int32, {6, 3, 32}), out, rotary)));
  EXPECT_TRUE(rejects("out", with(x, out.slice(1, 0, 2), rotary)));
  EXPECT_TRUE(rejects("out", with(x, Array(DType::float16, {6, 3, 32}), rotary)));
  EXPECT_TRUE(rejects("out", with(x.slice(2, 0, 16), x.slice(2, 8, 16), rotary)));
  out.fetch();
  EXPECT_TRUE(out.bytes() == Bytes(out.bytes().size(), kPoison));
}

}  // namespace
}  // namespace trunkline::test
