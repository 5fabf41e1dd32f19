// A caller may, by mistake, write a batch while a GPU plans it. The plan must still be safe to run.
// This reaches past the public API.
#include <gtest/gtest.h>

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

TEST(RacingBatch, NeverLeadsOutOfBounds) {
  constexpr int kRequests = 4;
  constexpr int kWidth = 3;
  constexpr int kTokens = 8;
  constexpr plan::Loop kLoop{16, 16, 1, 1, 16, 100};
  plan::Settings settings{.shape = {1, 1, 8, 8, 5, 16},
                          .mask = {},
                          .model = {kLoop, kLoop, 4, 3, 1, 1, 10, 10, 10, 1e3, 1}};
  settings.limits = plan::limits_for({kRequests, kTokens, kRequests * kWidth}, settings);

  int valid = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::int32_t> table(std::size_t{kRequests} * kWidth, 2);
    std::vector<std::int32_t> lengths(kRequests, 40);
    std::vector<std::int32_t> offsets{0, 2, 4, 6, kTokens};
    InterruptedExecutor executor;
    executor.interrupt = [&] {
      std::vector<std::int32_t>& array = *std::array{&table, &lengths, &offsets}[random() % 3];
      if (random() % 4 != 0) return;
      array[random() % array.size()] = std::array{-1, 0, 3, 8, 48, 1000}[random() % 6];
    };
    plan::BatchArrays batch{};
    batch.block_table = {table.data(), true, false, false, kWidth, 1};
    batch.seq_lens = {lengths.data(), true, false, false, 1};
    batch.cu_seqlens_q = {offsets.data(), true, false, false, 1};
    batch.size = batch.table_rows = kRequests;
    batch.table_width = kWidth;
    batch.page_tokens = settings.shape.page_size;
    const plan::Planned planned = plan::make_plan(executor, batch, settings);

    const Work& work = planned.work;
    valid += work.tally->is_valid ? 1 : 0;
    ASSERT_LE(work.tally->rows, kTokens) << seed;
    ASSERT_LE(planned.requests.page_count, kRequests * kWidth) << seed;
    for (int i = 0; i < work.tally->rows; ++i) ASSERT_LT(work.rows[i].token, work.tally->rows);
    for (int i = 0; i < work.tally->items; ++i) {
      const WorkItem& item = work.items[i];
      for (int position = item.tokens.begin; position < item.tokens.end; ++position) {
        const std::int32_t page = work.pages[item.table + position / 16];
        ASSERT_TRUE(page >= 0 && page < settings.shape.pages) << seed;
      }
    }
  }
  EXPECT_GT(valid, 1000);
}

}  // namespace
}  // namespace trunkline::test
