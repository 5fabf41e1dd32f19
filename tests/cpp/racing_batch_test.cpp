// A caller may, by mistake, write a batch while a GPU plans it. The plan must still be safe to run.
// This reaches past the public API.
#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <random>

#include "plan/runner.h"

namespace trunkline::test {
namespace {

/// Lets the caller write before each of the steps that read the batch.
struct InterruptedExecutor : plan::HostExecutor {
  std::function<void()> interrupt;

  const std::int64_t* scan(std::int32_t count, const auto& value) {
    return HostExecutor::scan(count, [&](std::int32_t i) { return interrupt(), value(i); });
  }
  std::int32_t find_first(std::int32_t count, const auto& test) const {
    return interrupt(), HostExecutor::find_first(count, test);
  }
  void for_each(std::int32_t count, const auto& function) const {
    interrupt(), HostExecutor::for_each(count, function);
  }
  void fill(std::int32_t* array, std::int32_t count, const auto& value) const {
    interrupt(), HostExecutor::fill(array, count, value);
  }
};

constexpr int kRequests = 4;
constexpr int kWidth = 3;
constexpr int kTokens = 8;

using Vector = std::vector<std::int32_t>;

/// A valid batch in each layout, with every array that the layout takes.
struct RacedBatch {
  RacedBatch(plan::Layout layout, bool has_extras) {
    using enum plan::Layout;
    arrays.size = kRequests;
    arrays.table_rows = layout == packed ? 1 : 5;
    arrays.table_width = layout == table ? kWidth : layout == csr ? kRequests * kWidth : 1;
    arrays.page_tokens = layout == packed ? 192 : layout == dense ? 48 : 16;
    give(arrays.seq_lens, Vector(kRequests, 40));
    give(arrays.cu_seqlens_q, {0, 2, 4, 6, kTokens});
    if (layout == table || layout == csr) {
      give(arrays.block_table, Vector(std::size_t{5} * kWidth, 2));
      arrays.block_table.column_stride = 1;
      if (layout == table) arrays.block_table.row_stride = kWidth;
    }
    if (layout == csr) give(arrays.page_indptr, {0, 3, 6, 9, 12});
    if (layout == packed) give(arrays.cu_seqlens_k, {0, 48, 96, 144, 192});
    if (!has_extras) return;
    give(arrays.seqused_q, {2, 1, 2, 0});
    give(arrays.left_pad, {0, 3, 3, 17});
    if (layout == table || layout == dense) give(arrays.batch_index, {4, 0, 0, 2});
  }

  void give(IndexArray& array, Vector values) {
    array = {vectors.emplace_back(std::move(values)).data(), true, false, false, 1};
  }

  std::deque<Vector> vectors;
  plan::BatchArrays arrays{};
};

testing::AssertionResult stays_in_bounds(const plan::Planned& planned,
                                         const plan::BatchArrays& batch,
                                         const plan::Settings& settings) {
  const Work& work = planned.work;
  const Tally& tally = *work.tally;
  const trunkline::Shape& shape = settings.shape;
  const std::int64_t page_count = planned.requests.page_count;
  const int parts = settings.mask.parts();
  if (tally.tokens > kTokens || tally.rows != tally.tokens * parts ||
      tally.states > settings.limits.states ||
      page_count > batch.table_entries() + kRequests * (parts - 1)) {
    return testing::AssertionFailure() << "the plan is too large";
  }
  for (int i = 0; i < tally.rows; ++i) {
    const Row& row = work.rows[i];
    if (row.token < 0 || row.token >= tally.tokens || row.request >= kRequests ||
        row.slot >= shape.pages * shape.page_size || row.first_state + row.states > tally.states) {
      return testing::AssertionFailure() << "row " << i;
    }
  }
  for (int i = 0; i < tally.items; ++i) {
    const WorkItem& item = work.items[i];
    for (int position = item.tokens.begin; position < item.tokens.end; ++position) {
      const std::int64_t entry = item.table + (position + item.shift) / shape.page_size;
      if (entry < 0 || entry >= page_count || work.pages[entry] < 0 ||
          work.pages[entry] >= shape.pages) {
        return testing::AssertionFailure() << "item " << i << " at position " << position;
      }
    }
  }
  return testing::AssertionSuccess();
}

TEST(RacingBatch, NeverLeadsOutOfBounds) {
  constexpr plan::Loop kLoop{16, 16, 1, 1, 16, 100};
  int valid = 0;
  for (unsigned seed = 0; seed < 6000; ++seed) {
    const auto layout = static_cast<plan::Layout>(seed % 4);
    RacedBatch batch(layout, seed % 3 > 0);
    plan::Settings settings{
        .shape = {1, 1, 8, 8, batch.arrays.table_rows, batch.arrays.page_tokens},
        .mask = seed % 5 < 2 ? Mask{.left = 9, .right = 0, .sinks = 20} : Mask{},
        .model = {kLoop, kLoop, 4, 3, 1, 1, 10, 10, 10, 1e3, 1}};
    settings.limits =
        plan::limits_for({kRequests, kTokens, batch.arrays.table_entries()}, settings);

    std::mt19937 random(seed);
    InterruptedExecutor executor;
    executor.interrupt = [&] {
      Vector& array = batch.vectors[random() % batch.vectors.size()];
      if (random() % 4 != 0) return;
      array[random() % array.size()] = std::array{-1, 0, 1, 3, 8, 48, 1000}[random() % 7];
    };
    const plan::Planned planned = plan::run_all_stages(executor, batch.arrays, settings);
    valid += planned.work.tally->is_valid ? 1 : 0;
    ASSERT_TRUE(stays_in_bounds(planned, batch.arrays, settings)) << "seed " << seed;
  }
  EXPECT_GT(valid, 2000);
}

}  // namespace
}  // namespace trunkline::test
