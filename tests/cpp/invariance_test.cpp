// batch_invariant. Every request here holds the same text, so a query's bits may depend only on its
// position and on the positions that it sees.
#include <bit>
#include <map>

#include "cases/cases.h"
#include "fixture.h"

namespace trunkline::test {
namespace {

/// Remembers the bits of every query that it has run.
class Ledger {
 public:
  Ledger(Device device, Case like) : device_(device), like_(std::move(like)) {
    like_.plan.batch_invariant = true;
    like_.data.one_text = true;
  }

  /// The settings of the batches to come.
  Case& like() { return like_; }
  const PlanStats& last_stats() const { return stats_; }

  /// Whether the batch has queries that came before, all with the same bits. The first batch is
  /// held to the reference instead.
  testing::AssertionResult agrees(Requests requests) {
    like_.requests = std::move(requests);
    const Scenario scenario(like_);
    Plan plan = scenario.plan(device_);
    const Result result = scenario.run(plan, device_);
    stats_ = plan.stats();

    const bool is_first = bits_.empty();
    bool repeats = false;
    ++batches_;
    for (const auto [token, request, number, position] : scenario.queries()) {
      const auto [begin, end] = visible(scenario.spec.requests[request], number, like_.plan);
      const int node = like_.scoring.tree_mask ? number : 0;
      const Entry now{bits_of(result, token), batches_};
      const Entry& before = bits_.try_emplace({position, begin, end, node}, now).first->second;
      repeats |= before.batch < batches_;
      if (before.bits == now.bits) continue;
      return testing::AssertionFailure()
             << "token " << token << ", at position " << position << ", had other bits in batch "
             << before.batch << " than now, in batch " << batches_;
    }
    if (is_first) return matches_reference(scenario, result, stats_.kernel);
    return testing::AssertionResult(repeats) << "there is nothing to compare";
  }

 private:
  struct Entry {
    std::vector<std::uint32_t> bits;
    int batch;
  };

  static std::vector<std::uint32_t> bits_of(const Result& result, int token) {
    std::vector<std::uint32_t> bits;
    for (const Array& array : {result.out, result.lse}) {
      for (int head = 0; head < (array.rank() == 3 ? array.size(1) : 1); ++head) {
        for (const float value : array.row({token, head})) {
          bits.push_back(std::bit_cast<std::uint32_t>(value));
        }
      }
    }
    return bits;
  }

  Device device_;
  Case like_;
  std::map<std::array<int, 4>, Entry> bits_;
  int batches_ = 0;
  PlanStats stats_;
};

ON_EVERY_BACKEND(Invariance);

/// Enough KV heads for every loop. A float32 output hides no bit of the sums.
Case usual() { return {.heads = {6, 3}, .dims = {32}, .fp32_out = true}; }

Requests prefill(int length, int queries) { return {{.length = length, .queries = queries}}; }

/// The last tokens before 800, decoded alone, in twos on a trunk, and in a short prefill.
void expect_agreement_around_800(Ledger& ledger) {
  EXPECT_TRUE(ledger.agrees(prefill(800, 40)));
  EXPECT_TRUE(ledger.agrees(lengths({800, 769, 768, 761})));
  EXPECT_TRUE(ledger.agrees(with_queries({2, 1}, behind(768, lengths({32, 1, 0, 9, 20, -3})))));
}

TEST_P(Invariance, AloneAmongStrangersReorderedAndSharedOrNot) {
  Ledger ledger(device(), usual());
  EXPECT_TRUE(ledger.agrees(lengths({5000})));
  const Requests strangers = copies(50, 30) + lengths({0, 1, 255, 256, 257, 700});
  EXPECT_TRUE(ledger.agrees(strangers + copies(7, 90) + lengths({5000})));

  const Requests sharers = behind(2100, behind(2500, lengths({400, 20, 20})) + copies(5, 20));
  EXPECT_TRUE(ledger.agrees(sharers + strangers));
  EXPECT_TRUE(ledger.agrees(shuffled(sharers + strangers)));
  ledger.like().plan.share = false;
  EXPECT_TRUE(ledger.agrees(behind(4600, lengths({400, 20}))));
}

TEST_P(Invariance, WholeChunksAreStillShared) {
  Ledger ledger(device(), usual());
  EXPECT_TRUE(ledger.agrees(behind(2700, copies(8, 50))));
  EXPECT_EQ(ledger.last_stats().kv_bytes_saved, 7 * (2048 + 512) * 3 * 2 * 32 * 2);
}

TEST_P(Invariance, OnAnyNumberOfThreadsOrSms) {
  Ledger ledger(device(), usual());
  const Requests requests = with_queries({1, 1, 12}, behind(1100, lengths({1, 300, 40})));
  for (const int workers : {1, 2, 7, 48}) {
    GetParam().resize(workers);
    EXPECT_TRUE(ledger.agrees(requests)) << workers << " workers";
  }
  if (device().is_cpu()) return;
  for (const int free_sms : {1, 5}) {
    ledger.like().plan.sm_margin = info().gpus.at(device().index).sms - free_sms;
    EXPECT_TRUE(ledger.agrees(requests)) << free_sms << " SMs";
  }
}

TEST_P(Invariance, InPrefillOfAnyChunksAndInDecode) {
  Case like = usual();
  like.heads = {3, 3};
  Ledger ledger(device(), like);
  EXPECT_TRUE(ledger.agrees(prefill(600, 600)));
  EXPECT_TRUE(
      ledger.agrees(prefill(7, 7) + prefill(250, 3) + prefill(270, 20) + prefill(599, 130)));
  EXPECT_TRUE(ledger.agrees(lengths({1, 2, 16, 17, 255, 256, 257, 511, 512, 513, 600})));
  EXPECT_TRUE(ledger.agrees(with_queries({1, 90, 4}, behind(512, lengths({1, 60, 2, 88, 0})))));
}

TEST_P(Invariance, UnderWindowsAndWithoutACausalMask) {
  for (const PlanOptions& mask : {PlanOptions{.window = {9, 0}},
                                  {.window = {530, 0}},
                                  {.causal = false, .window = {300, 3}},
                                  {.causal = false}}) {
    SCOPED_TRACE(mask.window.left);
    Case like = usual();
    like.plan = mask;
    Ledger ledger(device(), like);
    expect_agreement_around_800(ledger);
  }
}

TEST_P(Invariance, InPagesOfAnySizeAndLayout) {
  Ledger ledger(device(), usual());
  for (const auto& [page_size, layout] : {std::pair{16, Layout::token_major},
                                          {1, Layout::token_major},
                                          {3, Layout::head_major},
                                          {48, Layout::odd_strides},
                                          {512, Layout::fused}}) {
    SCOPED_TRACE(page_size);
    ledger.like().page_size = page_size;
    ledger.like().layout = layout;
    ledger.like().csr = page_size == 1;
    expect_agreement_around_800(ledger);
  }
}

TEST_P(Invariance, ForOtherHeadsDimsAndPrecisions) {
  for (const Case& like : {Case{.heads = {7, 1}, .dims = {128}, .precision = kFp16},
                           Case{.heads = {1, 1}, .dims = {192, 128}, .fp32_out = true},
                           Case{.heads = {3, 3}, .dims = {256}, .run = {.scale = -0.1}},
                           Case{.heads = {4, 2}, .dims = {72, 40}, .precision = kFp32}}) {
    if (!GetParam().supports(like.precision.value_or(kBf16))) continue;
    SCOPED_TRACE(like.dims.qk);
    Ledger ledger(device(), like);
    expect_agreement_around_800(ledger);
  }
}

// Alone, a query's 3 rows would suit the narrow loop. The prefill has 66, which a gang may take.
TEST_P(Invariance, OnALatentWhereverItsRotaryPartLies) {
  for (const Dims dims : {Dims{576, 512, Cache::latent}, {288, 256, Cache::latent}}) {
    SCOPED_TRACE(dims.qk);
    GetParam().select();
    Ledger ledger(device(), {.heads = {3, 1}, .dims = dims, .fp32_out = true});
    EXPECT_TRUE(ledger.agrees(prefill(300, 22)));
    ledger.like().dims.cache = Cache::rope_apart;
    EXPECT_TRUE(ledger.agrees(with_queries({2, 1}, behind(256, lengths({44, 23, 30})))));
    EXPECT_GT(ledger.last_stats().shared_nodes, 0);
    ledger.like().page_size = 3;
    GetParam().resize(1);  // which folds the chunks as it goes
    EXPECT_TRUE(ledger.agrees(lengths({290})));
  }
}

ON_EVERY_KERNEL(FeatureInvariance);

/// The features' cases are many, so each is small.
Case slight(Case spec) {
  spec.heads = {2, 1};
  spec.dims = {spec.precision ? spec.dims.qk : 16};
  spec.fp32_out = true;
  return spec;
}

TEST_P(FeatureInvariance, WithEachMaskScoringOptionAndFormOfFp8) {
  const PerHead each{scattered(0.7, 1.3), Spread::heads};
  const Case cases[] = {
      {.name = "few sink tokens", .plan = {.window = {40, 0}, .sink_tokens = 4}},
      {.name = "sink tokens of two chunks", .plan = {.window = {300, 0}, .sink_tokens = 290}},
      {.name = "sink tokens that meet the window",
       .plan = {.window = {500, 0}, .sink_tokens = 280}},
      {.name = "chunks", .plan = {.sink_tokens = 3, .attention_chunk = 390}},
      {.name = "softcap", .run = {.softcap = 2}},
      {.name = "ALiBi", .scoring = {.alibi_slopes = {scattered(0.002, 0.02), Spread::heads}}},
      {.name = "sink logits", .scoring = {.sink_logits = scattered(3, 9)}},
      {.name = "scales", .scoring = {.q_scale = each, .k_scale = each, .v_scale = each}},
      {.name = "an FP8 cache", .dims = {32}, .run = {.k_scale = 0.7}, .precision = kFp16OverFp8},
      {.name = "FP8 throughout", .dims = {80}, .precision = kFp8},
  };
  for (const Case& like : cases) {
    SCOPED_TRACE(like.name);
    Ledger ledger(device(), slight(like));
    expect_agreement_around_800(ledger);
  }
}

TEST_P(FeatureInvariance, WithATreeMaskInAnyBatch) {
  Ledger ledger(device(), slight({.scoring = {.tree_mask = binary_tree}}));
  EXPECT_TRUE(ledger.agrees(prefill(520, 15)));
  EXPECT_TRUE(ledger.agrees(with_queries({1, 15, 7}, behind(512, lengths({30, 8, 0, 9})))));
}

TEST_P(FeatureInvariance, HoweverTheBatchIsDescribed) {
  const Requests sharers = with_queries({2, 1, 9}, behind(528, lengths({32, 20, 12})));
  Ledger ledger(device(), slight({.plan = {.window = {300, 0}, .sink_tokens = 5}}));
  const Case first = ledger.like();
  EXPECT_TRUE(ledger.agrees(prefill(560, 40)));
  EXPECT_TRUE(ledger.agrees(with_left_pad({7}, sharers)));
  const std::pair<const char*, void (*)(Case&)> changes[] = {
      {"dense", [](Case& like) { like.keys = Keys::dense; }},
      {"packed", [](Case& like) { like.keys = Keys::packed; }},
      {"sequences", [](Case& like) { like.sequences = true; }},
      {"batch_index", [](Case& like) { like.batch_index = true; }},
      {"heads apart", [](Case& like) { like.plan.pack_gqa = false; }},
      {"appended", [](Case& like) { like.append.emplace(); }}};
  for (const auto& [name, change] : changes) {
    change(ledger.like() = first);
    EXPECT_TRUE(ledger.agrees(sharers)) << name;
  }
}

}  // namespace
}  // namespace trunkline::test
