// The size limits, and how memory follows the size of the work. All is counted in bytes.
#include "call.h"
#include "support/allocations.h"
#include "support/dice.h"
#include "trunkline/paged_cache.h"

namespace trunkline::test {
namespace {

using std::int64_t;
using Numbers = std::vector<int64_t>;

constexpr PagedCache::Format kFormat{.kv_heads = 1, .head_dim = 8, .page_size = 4};

int64_t bytes_asked_by(const Calls& calls) {
  const int64_t before = allocated_bytes();
  in_new_thread(calls);  // which has no spare plan
  return allocated_bytes() - before;
}

void expand(View& view, int axis, int64_t size) {
  view.shape[axis] = size;
  view.strides[axis] = 0;
}

// clang-format off
constexpr Mistake kPastALimit[] = {
    {"2^30 tokens", "seq_lens", [](Call& c) {
       expand(c.batch.block_table, 1, 1 << 27);
       c.scenario.seq_lens.set({0}, (1 << 30) + 1); }},
    {"2^24 requests", "seq_lens", [](Call& c) { expand(c.batch.seq_lens, 0, (1 << 24) + 1); }},
    {"2^26 tokens x heads", "q", [](Call& c) { expand(c.inputs.q, 0, (1 << 24) + 1); }},
    {"2^16 heads", "q", [](Call& c) { expand(c.inputs.q, 1, (1 << 16) + 1); }},
    {"2^31 - 2 along an axis", "block_table", [](Call& c) { expand(c.batch.block_table, 1, INT32_MAX); }},
    {"256 splits", "num_splits", [](Call& c) { c.plan.num_splits = 257; }},
};
// clang-format on

void expect_refused_at_once(const char* argument, const Calls& call) {
  EXPECT_LT(bytes_asked_by([&] { EXPECT_TRUE(rejects(argument, call)); }), 1 << 17) << argument;
}

TEST(Sizes, OnePastALimitIsRefusedBeforeAnyMemoryIsTakenForIt) {
  for (const auto& [what, argument, make] : kPastALimit) {
    SCOPED_TRACE(what);
    Call call(Device::cpu(), {4, 1}, {8});
    make(call);
    expect_refused_at_once(argument, std::ref(call));
  }
  const auto refuse = [](const char* argument, PagedCache::Format format, int64_t pages) {
    expect_refused_at_once(argument, [&] { PagedCache(format, pages).add(); });
  };
  refuse("pages", kFormat, (1 << 28) + 1);
  refuse("layers", {.layers = 4097, .kv_heads = 1, .head_dim = 8}, 1);
  refuse("page_size", {.kv_heads = 1, .head_dim = 8, .page_size = (1 << 20) + 1}, 1);
  PagedCache cache(kFormat, 1);
  expect_refused_at_once("pages", [&] { cache.reserve((1 << 28) + 1); });
  expect_refused_at_once("counts",
                         [&] { cache.extend(Numbers{cache.add()}, Numbers{(1 << 30) + 1}); });
}

TEST(Sizes, ThePlannerTakesMemoryInProportion) {
  set_num_threads(4);
  const auto bytes_for = [](int requests, int tokens) {
    const Scenario scenario({.requests = shuffled(behind(tokens / 2, copies(requests, tokens / 2))),
                             .heads = {4, 1},
                             .dims = {8},
                             .page_size = 8},
                            Scenario::kTablesOnly);
    return bytes_asked_by([&] { scenario.plan(Device::cpu()); });
  };
  const int64_t usual = bytes_for(64, 512);
  EXPECT_LT(bytes_for(640, 512), 12 * usual);
  EXPECT_LT(bytes_for(64, 5120), 12 * usual);
}

/// Sequences come, fork, grow and go, and every few steps a plan follows them.
class Server {
 public:
  void step(Dice& dice) {
    const int64_t any = live_[dice.below(std::ssize(live_))];
    const int kind = dice.below(8);
    if (std::ssize(live_) == kMostLive || cache_.length(any) > kMostTokens) {
      retire(any);
    } else if (kind < 2) {
      live_.push_back(cache_.fork(any, dice.below(cache_.length(any) + 1)));
    } else if (kind < 7) {
      const View fresh = tokens(dice.between(1, kMostLive));
      cache_.append(any, fresh, fresh);
    } else {
      decode();
    }
  }

  int64_t used_pages_after_freeing_all() {
    for (const int64_t sequence : live_) cache_.free(sequence);
    return cache_.used_pages();
  }

 private:
  static constexpr int kMostLive = 8;
  static constexpr int kMostTokens = 40;

  View tokens(int64_t count) const { return ones_.slice(0, 0, count).on(Device::cpu()); }
  Inputs inputs(int64_t count) const {
    return {tokens(count),
            cache_.k_cache(),
            cache_.v_cache(),
            {},
            Inputs::Appended{tokens(count), tokens(count)}};
  }

  /// Each leaves a text of its own behind, so the cache must keep forgetting.
  void retire(int64_t sequence) {
    const Numbers text(cache_.length(sequence), sequence);
    cache_.remember(sequence, text);
    cache_.free(sequence);
    std::erase(live_, sequence);
    if (live_.empty()) live_.push_back(cache_.add(Tokens(text).first(text.size() / 2)));
  }

  void decode() {
    const int64_t count = std::ssize(live_);
    plan_.update(cache_.extend(live_, Numbers(count, 1)).batch());
    out_.set({count - 1}, 0);
    plan_.run(inputs(count), {out_.slice(0, 0, count).on(Device::cpu())});
    ASSERT_EQ(out_.get({count - 1}), 1);
  }

  using Tokens = PagedCache::Tokens;
  const Array ones_ = Array::of(DType::float16, {kMostLive, 1, 8}, std::vector(kMostLive * 8, 1.0));
  const Array out_ = ones_.clone();
  PagedCache cache_{kFormat, 200};
  Numbers live_{cache_.add()};
  Plan plan_{inputs(0), cache_.extend({}, {}).batch()};
};

TEST(Sizes, MemoryStaysFlatOver100000StepsOfAPagedCache) {
  set_num_threads(1);
  Dice dice(0);
  Server server;
  const auto peak_of = [&](int steps) {
    int64_t peak = 0;
    for (; steps > 0; --steps) {
      server.step(dice);
      peak = std::max(peak, held_bytes());
    }
    return peak;
  };
  const int64_t early = peak_of(10000);
  // Less than a byte for each sequence that came and went, and a tenth of one for each step.
  EXPECT_LT(peak_of(90000) - early, 8192);
  EXPECT_EQ(server.used_pages_after_freeing_all(), 0);
}

}  // namespace
}  // namespace trunkline::test
