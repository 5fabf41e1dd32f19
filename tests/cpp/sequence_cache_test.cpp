// The growable cache, against a list of tokens.
#include "trunkline/sequence_cache.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "fixture.h"
#include "support/number.h"

namespace trunkline::test {
namespace {

constexpr int kQHeads = 4;
constexpr int kHeads = 2;
constexpr int kDim = 32;
constexpr int kTokenValues = kHeads * kDim;

SequenceCache::Format format_on(Device device, DType dtype = DType::float16) {
  return {.kv_heads = kHeads, .head_dim = kDim, .dtype = dtype, .device = device};
}

struct Step {
  Array q;
  Array k;
  Array v;
  Array out;
  Array lse;

  Step(int tokens, unsigned seed, DType dtype = DType::float16)
      : q(Array::normal(dtype, {tokens, kQHeads, kDim}, 3 * seed)),
        k(Array::normal(dtype, {tokens, kHeads, kDim}, 3 * seed + 1, Layout::head_major)),
        v(Array::normal(dtype, {tokens, kHeads, kDim}, 3 * seed + 2, Layout::gapped)),
        out(DType::float32, {tokens, kQHeads, kDim}),
        lse(DType::float32, {tokens, kQHeads}) {}

  Inputs::Appended appended(Device device) const { return {k.on(device), v.on(device)}; }
  Outputs outputs(Device device) const { return {out.on(device), lse.on(device)}; }

  void append_to(SequenceCache& cache) const {
    cache.append(k.on(cache.format().device), v.on(cache.format().device));
  }
};

/// The values of a view of 16-bit tokens, in row-major order.
std::vector<float> read(const View& view) {
  std::vector<float> values;
  std::vector<std::uint16_t> row(view.shape[2]);
  for (std::int64_t token = 0; token < view.shape[0]; ++token) {
    for (std::int64_t head = 0; head < view.shape[1]; ++head) {
      const auto* from = static_cast<const std::uint16_t*>(view.data) + token * view.strides[0] +
                         head * view.strides[1];
      copy(view.device, row.data(), from, 2 * row.size());
      for (const std::uint16_t bits : row) values.push_back(from_bits(view.dtype, bits));
    }
  }
  return values;
}

struct TokenList {
  std::vector<float> k;
  std::vector<float> v;

  int length() const { return static_cast<int>(k.size()) / kTokenValues; }

  void add(const Step& step) {
    std::ranges::copy(step.k.values(), std::back_inserter(k));
    std::ranges::copy(step.v.values(), std::back_inserter(v));
  }

  void truncate(int tokens) {
    k.resize(tokens * kTokenValues);
    v.resize(tokens * kTokenValues);
  }

  bool is_in(const SequenceCache& cache) const {
    return cache.length() == length() && read(cache.keys()) == k && read(cache.values()) == v;
  }

  /// Weights may be rounded to q's dtype, which moves an output by that share of the mean of |v|.
  void expect_result(const Step& step, int window, double scale) const {
    step.out.fetch();
    step.lse.fetch();
    const std::vector<float> q = step.q.values();
    for (int row = 0; row < step.q.size(0) * kQHeads; ++row) {
      const int token = row / kQHeads;
      const int head = row % kQHeads;
      const int place = length() - static_cast<int>(step.q.size(0)) + token;
      double total = 0;
      double sums[kDim] = {};
      double sizes[kDim] = {};
      for (int key = window < 0 ? 0 : std::max(place - window, 0); key <= place; ++key) {
        const int first = key * kTokenValues + head / (kQHeads / kHeads) * kDim;
        double score = 0;
        for (int d = 0; d < kDim; ++d) score += double{q[row * kDim + d]} * k[first + d];
        const double weight = std::exp(scale * score);
        total += weight;
        for (int d = 0; d < kDim; ++d) {
          sums[d] += weight * v[first + d];
          sizes[d] += weight * std::abs(v[first + d]);
        }
      }
      ASSERT_NEAR(step.lse.get({token, head}), std::log(total), 2e-5);
      const double share = unit_roundoff(step.q.dtype()) + 1e-5;
      for (int d = 0; d < kDim; ++d) {
        ASSERT_NEAR(step.out.get({token, head, d}), sums[d] / total, share * sizes[d] / total);
      }
    }
  }
};

ON_EVERY_BACKEND(Sequence);

TEST_P(Sequence, FollowsAListThroughRandomCalls) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    SequenceCache cache(format_on(device(), dtype));
    TokenList list;
    std::mt19937 random(static_cast<unsigned>(dtype));
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    for (unsigned turn = 0; turn < 15; ++turn) {
      const Step step(turn % 3 == 0 ? below(40) : 1, turn, dtype);
      const int window = turn % 2 == 0 ? -1 : below(20);
      const bool appends_first = turn % 4 == 2;
      if (appends_first) step.append_to(cache);
      cache.attend(step.q.on(device()),
                   appends_first ? std::nullopt : std::optional(step.appended(device())),
                   step.outputs(device()), {.window = {window, 0}}, {.scale = 0.2});
      list.add(step);
      list.expect_result(step, window, 0.2);
      if (turn % 5 == 4) {
        list.truncate(list.length() - below(list.length() / 2 + 1));
        cache.truncate(list.length());
      }
      if (turn == 7) cache.reserve(cache.capacity() + 1);
      ASSERT_TRUE(list.is_in(cache)) << "turn " << turn;
    }
  }
}

TEST_P(Sequence, NeverReadsTokensThatItHasDropped) {
  SequenceCache cache(format_on(device()));
  const Array poison(DType::float16, {40, kHeads, kDim});
  const View nan = poison.on(device());
  cache.append(nan, nan);
  const std::int64_t capacity = cache.capacity();
  cache.clear();
  EXPECT_EQ(cache.capacity(), capacity);

  const Step step(3, 1);
  cache.attend(step.q.on(device()), step.appended(device()), step.outputs(device()));
  TokenList list;
  list.add(step);
  list.expect_result(step, -1, 1 / std::sqrt(kDim));
}

TEST_P(Sequence, ViewsOutliveGrowthAndTheCacheWhileTheirMemoryIsHeld) {
  std::optional<SequenceCache> cache(std::in_place, format_on(device()));
  const Step step(16, 1);
  step.append_to(*cache);
  const View keys = cache->keys();
  const View values = cache->values();
  const std::shared_ptr<void> memory = cache->memory();

  cache->append(keys, values);  // its own tokens, while it moves them
  EXPECT_NE(cache->keys().data, keys.data);
  TokenList list;
  list.add(step);
  list.add(step);
  EXPECT_TRUE(list.is_in(*cache));
  cache.reset();
  EXPECT_EQ(read(keys), step.k.values());
}

// A quarter turn for each position takes (1, 0) to (1, 0), (0, 1), (-1, 0), (0, -1).
TEST_P(Sequence, TurnsTokensByTheirPlaces) {
  const Array cos = Array::of(DType::float32, {4, 1}, {1, 0, -1, 0});
  const Array sin = Array::of(DType::float32, {4, 1}, {0, 1, 0, -1});
  const Rotary rotary{cos.on(device()), sin.on(device())};
  const Step step(1, 1);
  step.k.set({0, 0, 0}, 1);
  step.k.set({0, 0, 1}, 0);
  const MutableView q = step.q.on(device());
  Inputs::Appended appended = step.appended(device());
  appended.rotary = rotary;
  appended.rotated_q = q;

  SequenceCache cache(format_on(device()));
  for (int i = 0; i < 2; ++i) {
    cache.attend(q, appended, step.outputs(device()));
    cache.append(appended.k, appended.v, {.rotary = rotary});
  }
  const std::vector<float> keys = read(cache.keys());
  for (int place = 0; place < 4; ++place) {
    EXPECT_EQ(keys[place * kTokenValues], cos.get({place}));
    EXPECT_EQ(keys[place * kTokenValues + 1], sin.get({place}));
  }
}

// Small integers over a power of two are exact in FP8.
TEST_P(Sequence, KeepsScaledFp8ThroughGrowth) {
  SequenceCache cache(format_on(device(), DType::float8_e4m3));
  TokenList list;
  for (const int tokens : {10, 20, 1}) {
    const Step step(tokens, tokens);
    for (int i = 0; i < tokens * kTokenValues; ++i) {
      const Index at{i / kTokenValues, i / kDim % kHeads, i % kDim};
      for (const Array* array : {&step.k, &step.v}) array->set(at, std::round(array->get(at)));
    }
    cache.attend(step.q.on(device()), step.appended(device()), step.outputs(device()), {},
                 {.scale = 0.2, .k_scale = 0.25, .v_scale = 4.0});
    list.add(step);
    list.expect_result(step, -1, 0.2);
  }
}

TEST_P(Sequence, AnErrorChangesNothing) {
  SequenceCache cache(format_on(device()));
  const Step first(10, 1);
  first.append_to(cache);
  const void* data = cache.keys().data;
  const Step step(30, 2);  // would make it grow
  const View q = step.q.on(device());
  const Inputs::Appended appended = step.appended(device());
  const Outputs outputs = step.outputs(device());
  const Step one(1, 3, DType::bfloat16);

  EXPECT_TRUE(rejects("k", [&] { cache.append(q, appended.v); }));
  EXPECT_TRUE(rejects("v", [&] { cache.append(appended.k, one.v.on(device())); }));
  EXPECT_TRUE(rejects("k_scale", [&] { cache.append(appended.k, appended.v, {.k_scale = 0.0}); }));
  EXPECT_TRUE(rejects("q", [&] { cache.attend(q, {}, outputs); }));
  EXPECT_TRUE(rejects("q", [&] { cache.attend(q, one.appended(device()), outputs); }));
  EXPECT_TRUE(rejects("out", [&] { cache.attend(q, appended, one.outputs(device())); }));
  EXPECT_TRUE(rejects("window", [&] { cache.attend(q, appended, outputs, {.window = {-2, 0}}); }));
  EXPECT_THROW(cache.attend(one.q.on(device()), one.appended(device()), one.outputs(device())),
               TypeError);
  for (const std::int64_t count : {std::int64_t{-1}, INT64_MAX}) {
    EXPECT_TRUE(rejects("capacity", [&] { cache.reserve(count); }));
  }
  for (const int length : {-1, 11}) EXPECT_TRUE(rejects("length", [&] { cache.truncate(length); }));

  TokenList list;
  list.add(first);
  EXPECT_TRUE(list.is_in(cache));
  EXPECT_EQ(cache.keys().data, data);
  EXPECT_EQ(cache.capacity(), 16);
}

TEST_P(Sequence, AFailedAllocationChangesNothing) {
  SequenceCache cache({.kv_heads = 1024, .head_dim = 256, .device = device()});
  const Array token = Array::normal(DType::float16, {1, 1024, 256}, 1);
  const View view = token.on(device());
  cache.append(view, view);
  EXPECT_ANY_THROW(cache.reserve(1'000'000'000));  // a petabyte
  EXPECT_EQ(cache.capacity(), 16);
  EXPECT_EQ(read(cache.values()), token.values());
}

TEST_P(Sequence, RefusesAFormatThatAttentionWouldRefuse) {
  const auto make = [&](int heads, int dim, DType dtype = DType::float16) {
    return [=] { SequenceCache({heads, dim, dtype, device()}); };
  };
  EXPECT_TRUE(rejects("kv_heads", make(0, 64)));
  EXPECT_TRUE(rejects("dtype", make(1, 64, DType::int32)));
  for (const int dim : {0, 20, 520}) EXPECT_TRUE(rejects("head_dim", make(1, dim)));
  EXPECT_EQ(complaint(make(1, 512)).empty(), device().is_cpu());
  EXPECT_EQ(complaint(make(1, 24, DType::float8_e4m3)).empty(), device().is_cpu());
  EXPECT_EQ(complaint(make(1, 64, DType::float32)).empty(), device().is_cpu());
}

TEST(SequenceMemory, GrowsGeometricallyAndKeepsHeadsOutOfEachOthersCacheSets) {
  SequenceCache cache({.kv_heads = 8, .head_dim = 8});
  const Array token = Array::normal(DType::float32, {1, 8, 8}, 1);
  const View view = token.on(Device::cpu());
  std::int64_t moved = 0;
  while (cache.length() < 5000) {
    const std::int64_t before = cache.capacity();
    cache.append(view, view);
    if (cache.capacity() == before) continue;
    moved += cache.length() - 1;
    EXPECT_LE(cache.capacity(), before * 3 / 2 + 32);
    std::set<std::int64_t> blocks;  // in a processor cache whose ways hold 8 blocks of 16 tokens
    for (int head = 0; head < 8; ++head) blocks.insert(head * cache.capacity() / 16 % 8);
    EXPECT_EQ(blocks.size(), 8U);
  }
  EXPECT_LT(moved, 3 * cache.length());

  const View keys = cache.keys();
  EXPECT_EQ(keys.dtype, DType::float16);
  EXPECT_EQ(keys.strides, (Index{16, 16 * cache.capacity(), 1}));
  EXPECT_EQ(cache.values().data, static_cast<const std::uint16_t*>(keys.data) + 8);
}

ON_EVERY_GPU(SequenceOnAStream);

TEST_P(SequenceOnAStream, WaitsOnlyToGrowAndThenMovesWhatWasQueued) {
  const std::unique_ptr<Queue> queue = GetParam().new_queue();
  SequenceCache cache(format_on(device()));
  const Step step(7, 1);
  const View q = step.q.on(device());
  const Inputs::Appended appended = step.appended(device());
  const Outputs outputs = step.outputs(device());
  const auto attend = [&] { cache.attend(q, appended, outputs, {}, {}, queue->stream()); };
  const auto append = [&] { cache.append(appended.k, appended.v, {}, queue->stream()); };
  attend();  // a GPU may wait for every stream as it first loads a kernel
  queue->wait();
  cache.clear();

  const Step other(7, 2);
  const Inputs::Appended others = other.appended(device());
  EXPECT_TRUE(queue->stalled([&] {
    cache.append(others.k, others.v, {}, queue->stream());
    attend();
  }));
  append();
  attend();
  queue->wait();
  TokenList list;
  for (const Step* each : {&other, &step, &step, &step}) list.add(*each);
  EXPECT_TRUE(list.is_in(cache));
  list.expect_result(step, -1, 1 / std::sqrt(kDim));

  EXPECT_TRUE(rejects("graph", [&] { queue->capture(append); }));
  EXPECT_TRUE(rejects("graph", [&] { queue->capture(attend); }));
  EXPECT_TRUE(rejects("k", [&] { cache.append(step.k.on(Device::cpu()), appended.v); }));
  EXPECT_EQ(cache.length(), list.length());
}

}  // namespace
}  // namespace trunkline::test
