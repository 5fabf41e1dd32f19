#include <cmath>

#include "fixture.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Append);

/// Caches of pages of 16 that hold only poison.
Scenario empty_caches(int pages, Case spec = {}) {
  spec.requests = {{.length = 1, .pages = {pages - 1}}};
  return Scenario(spec, Scenario::kTablesOnly);
}

struct Tokens {
  Tokens(const Case& spec, DType dtype, const std::vector<double>& where)
      : k(Array::normal(dtype, {std::ssize(where), spec.heads.kv, spec.dims.qk}, 1, spec.layout)),
        v(Array::normal(dtype, {std::ssize(where), spec.heads.kv, spec.dims.v}, 2, spec.layout)),
        slots(Array::of(spec.index_dtype, {std::ssize(where)}, where, spec.layout)) {
    if (spec.dims.is_latent()) v = k.slice(2, 0, spec.dims.v);
  }

  Array k, v, slots;
};

void append_to(const Scenario& caches, const Tokens& tokens, Device device,
               const AppendOptions& options = {}) {
  append(tokens.k.on(device), tokens.v.on(device), caches.k_cache.on(device),
         caches.v_cache.on(device), tokens.slots.on(device), options);
  caches.k_cache.fetch();
  caches.v_cache.fetch();
}

/// Whether the caches hold, to the bit, the tokens whose slots exist and poison everywhere else.
bool hold_only(const Scenario& caches, const Tokens& tokens) {
  const Scenario expected(caches.spec, Scenario::kTablesOnly);
  for (const auto& [from, to] :
       {std::pair{tokens.k, expected.k_cache}, std::pair{tokens.v, expected.v_cache}}) {
    for (int token = 0; token < from.size(0); ++token) {
      const auto slot = static_cast<std::int64_t>(tokens.slots.get({token}));
      if (slot < 0 || slot >= to.size(0) * 16) continue;
      for (int head = 0; head < from.size(1); ++head) {
        for (int d = 0; d < from.size(2); ++d) {
          to.set({slot / 16, slot % 16, head, d}, from.get({token, head, d}));
        }
      }
    }
  }
  return caches.k_cache.bytes() == expected.k_cache.bytes() &&
         caches.v_cache.bytes() == expected.v_cache.bytes();
}

TEST_P(Append, ChangesOnlyItsSlotsAcrossAPageEdgeInEveryLayout) {
  for (int layout = 0; layout <= static_cast<int>(Layout::odd_strides); ++layout) {
    const Scenario caches = empty_caches(8, {.dims = {72, 40}, .layout = Layout(layout)});
    const Tokens tokens(caches.spec, DType::bfloat16, {7 * 16 + 14, 7 * 16 + 15, 32, 33, 34});
    append_to(caches, tokens, device());
    EXPECT_TRUE(hold_only(caches, tokens)) << "layout " << layout;
  }
}

TEST_P(Append, WritesALatentWhoseVIsAViewOfK) {
  for (const auto& [dims, layout] : {std::pair{Dims{576, 512, Cache::latent}, Layout::token_major},
                                     {{512, 512, Cache::latent}, Layout::gapped},
                                     {{288, 256, Cache::latent}, Layout::odd_strides}}) {
    const Scenario caches = empty_caches(3, {.heads = {1, 1}, .dims = dims, .layout = layout});
    for (const DType dtype : {DType::bfloat16, DType::float32}) {
      const Tokens tokens(caches.spec, dtype, {47, -1, 0});
      append_to(caches, tokens, device());
      EXPECT_TRUE(hold_only(caches, tokens)) << dims.qk;
    }
  }
}

// Its values could differ from those of k, and the two would race for the same slots.
TEST_P(Append, RejectsAVOfItsOwnForALatent) {
  const Scenario caches = empty_caches(2, {.heads = {1, 1}, .dims = {576, 512, Cache::latent}});
  Tokens tokens(caches.spec, DType::bfloat16, {0, 1});
  for (const Array& v :
       {Array::normal(DType::bfloat16, {2, 1, 512}, 2), tokens.k.slice(2, 64, 512)}) {
    tokens.v = v;
    EXPECT_TRUE(rejects("v", [&] { append_to(caches, tokens, device()); }));
  }
  caches.k_cache.fetch();
  EXPECT_TRUE(hold_only(caches, Tokens(caches.spec, DType::bfloat16, {})));
}

TEST_P(Append, SkipsNegativeSlots) {
  const Scenario caches = empty_caches(2, {.index_dtype = DType::int64});
  for (const std::vector<double>& slots : {std::vector<double>{}, {-1, 31, -0x1p32, 0}}) {
    const Tokens tokens(caches.spec, DType::bfloat16, slots);
    append_to(caches, tokens, device());
    EXPECT_TRUE(hold_only(caches, tokens));
  }
}

TEST_P(Append, RoundsToTheNearestValueOfTheCache) {
  const double edges[] = {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65519, 65520,
                          -1e30,      0x1p-24,    0x1p-25,     0x3p-25,     -0.0,  INFINITY};
  for (const Precision to : {kBf16, kFp16, kFp32}) {
    if (!GetParam().supports(to)) continue;
    for (const DType from : {DType::float32, DType::bfloat16, DType::float16}) {
      const Scenario caches = empty_caches(2, {.precision = to});
      const Tokens tokens(caches.spec, from, {3, 20});
      for (int d = 0; d < std::ssize(edges); ++d) tokens.k.set({0, 0, d}, edges[d]);
      append_to(caches, tokens, device());
      EXPECT_TRUE(hold_only(caches, tokens)) << static_cast<int>(from) << " to " << to.name;
    }
  }
}

TEST_P(Append, NeverWritesPastAFullCache) {
  const Scenario caches = empty_caches(2);
  const Tokens two(caches.spec, DType::bfloat16, {31, 32});
  if (device().is_cpu()) {
    EXPECT_TRUE(rejects("slots", [&] { append_to(caches, two, device()); }));
    EXPECT_TRUE(hold_only(caches, Tokens(caches.spec, DType::bfloat16, {})));
  } else {
    append_to(caches, two, device());
    EXPECT_TRUE(hold_only(caches, two));
  }
  const Tokens one(caches.spec, DType::bfloat16, {31});
  append_to(caches, one, device());
  EXPECT_TRUE(hold_only(caches, one));
}

TEST_P(Append, RejectsArraysThatDisagree) {
  const Scenario caches = empty_caches(2);
  const Tokens valid(caches.spec, DType::bfloat16, {0, 1});
  const auto with = [&](Array Tokens::*member, const Array& array) {
    Tokens tokens = valid;
    tokens.*member = array;
    return [=] { append_to(caches, tokens, device()); };
  };
  EXPECT_TRUE(rejects("k", with(&Tokens::k, valid.k.slice(1, 0, 1))));
  EXPECT_TRUE(rejects("k", with(&Tokens::k, Array(DType::int32, {2, 2, 128}))));
  EXPECT_TRUE(rejects("v", with(&Tokens::v, valid.v.slice(0, 0, 1))));
  EXPECT_TRUE(rejects("v", with(&Tokens::v, valid.v.slice(2, 0, 64))));
  EXPECT_TRUE(rejects("slots", with(&Tokens::slots, valid.slots.slice(0, 0, 1))));
  EXPECT_TRUE(rejects("slots", with(&Tokens::slots, Array::of(DType::float32, {2}, {0, 1}))));
  caches.k_cache.fetch();
  caches.v_cache.fetch();
  EXPECT_TRUE(hold_only(caches, Tokens(caches.spec, DType::bfloat16, {})));
}

/// What `append` should store of `tokens`, before it rounds.
Tokens as_stored(const Case& spec, const Tokens& tokens, const RotaryTables& rotary,
                 const std::vector<double>& k_scales, double v_scale) {
  const std::vector<float> slots = tokens.slots.values();
  Tokens stored(spec, DType::float32, {slots.begin(), slots.end()});
  for (int token = 0; token < std::ssize(slots); ++token) {
    for (int head = 0; head < spec.heads.kv && slots[token] >= 0; ++head) {
      const auto store = [&](const Array& to, std::vector<float> row, double scale) {
        for (float& x : row) x /= static_cast<float>(scale);
        to.set_row({token, head}, row);
      };
      const auto position = static_cast<int>(rotary.positions.get({token}));
      store(stored.v, tokens.v.row({token, head}), v_scale);
      store(stored.k,
            rotary.turned(tokens.k.row({token, head}), position,
                          spec.dims.is_latent() ? spec.dims.v : 0),
            k_scales[head]);
    }
  }
  return stored;
}

TEST_P(Append, TurnsKAndDividesByTheScales) {
  const Case cases[] = {
      {.dims = {64, 32}},
      {.dims = {72, 40}, .precision = kFp16, .layout = Layout::odd_strides},
      {.dims = {48}, .precision = kFp8, .layout = Layout::fused},
      {.dims = {320, 256, Cache::latent}, .precision = kFp8, .index_dtype = DType::int64}};
  for (const Case& spec : cases) {
    for (const bool interleaved : {false, true}) {
      const Scenario caches = empty_caches(3, spec);
      const Tokens tokens(spec, DType::float16, {47, -1, 0, 16});
      RotaryTables rotary(9, interleaved ? 48 : 20, interleaved, DType::bfloat16, spec.layout);
      rotary.positions = Array::of(spec.index_dtype, {4}, {8, -1, 0, 5}, spec.layout);
      const std::vector<double> k_scales{0.3, -1.7};
      const Array k_scale = Array::of(DType::float32, {2}, k_scales, spec.layout);
      const double v_scale = spec.dims.is_latent() ? 1 : 0.007;
      append_to(caches, tokens, device(), {k_scale.on(device()), v_scale, rotary.on(device())});
      EXPECT_TRUE(hold_only(caches, as_stored(spec, tokens, rotary, k_scales, v_scale)))
          << spec.dims.qk << ", " << interleaved;
    }
  }
}

TEST_P(Append, StoresQuantisedTokensAsTheyAre) {
  const Scenario caches = empty_caches(2, {.precision = kFp8});
  const Tokens tokens(caches.spec, kE4m3, {3, 20});
  append_to(caches, tokens, device(), {.k_scale = 0.01, .v_scale = 3.0});
  EXPECT_TRUE(hold_only(caches, tokens));
}

TEST_P(Append, ALatentHasOneScale) {
  const Scenario caches = empty_caches(2, {.dims = {320, 256, Cache::latent}});
  const Tokens tokens(caches.spec, DType::bfloat16, {3, 20});
  const auto with = [&](const Scale& k_scale, const Scale& v_scale) {
    return [=, &caches, &tokens, this] { append_to(caches, tokens, device(), {k_scale, v_scale}); };
  };
  const Array scales = Array::of(DType::float32, {2}, {2, 4});
  const Array equal = Array::of(DType::float32, {2}, {2, 4});
  const Array other = Array::of(DType::float32, {2}, {2, 8});
  EXPECT_TRUE(rejects("v_scale", with(2.0, 4.0)));
  EXPECT_TRUE(rejects("v_scale", with(1.0, 4.0)));
  EXPECT_TRUE(rejects("v_scale", with(scales.on(device()), 2.0)));
  EXPECT_TRUE(rejects("v_scale", with(scales.on(device()), other.on(device()))));
  EXPECT_NO_THROW(with(2.0, 2.0)());
  EXPECT_NO_THROW(with(scales.on(device()), scales.on(device()))());
  if (device().is_cpu()) {
    EXPECT_NO_THROW(with(scales.on(device()), equal.on(device()))());
  } else {
    EXPECT_TRUE(rejects("v_scale", with(scales.on(device()), equal.on(device()))));
  }
}

TEST_P(Append, RejectsBadOptions) {
  const Scenario caches = empty_caches(2);
  const Tokens tokens(caches.spec, DType::bfloat16, {0, 1});
  const auto with = [&](const AppendOptions& options) {
    return [&, options] { append_to(caches, tokens, device(), options); };
  };
  const Array scales = Array::normal(DType::float32, {2, 2}, 0);
  EXPECT_TRUE(rejects("k_scale", with({.k_scale = 0.0})));
  EXPECT_TRUE(rejects("v_scale", with({.v_scale = NAN})));
  EXPECT_TRUE(rejects("v_scale", with({.v_scale = scales.on(device())})));
  RotaryTables rotary(4, 64, false);
  EXPECT_TRUE(rejects("positions", with({.rotary = rotary.on(device())})));
  rotary.positions = Array::of(DType::int32, {2}, {3, 4});
  if (device().is_cpu()) {
    EXPECT_TRUE(rejects("rotary_cos", with({.rotary = rotary.on(device())})));
  }
  caches.k_cache.fetch();
  caches.v_cache.fetch();
  EXPECT_TRUE(hold_only(caches, Tokens(caches.spec, DType::bfloat16, {})));
}

}  // namespace
}  // namespace trunkline::test
