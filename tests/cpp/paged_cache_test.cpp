// The paged cache's memory on each device. The Python tests put its tables through random calls.
#include "trunkline/paged_cache.h"

#include "fixture.h"
#include "support/number.h"

namespace trunkline::test {
namespace {

constexpr int kLayers = 2;
constexpr int kPageSize = 4;
constexpr int kDim = 16;

using Numbers = std::vector<std::int64_t>;

PagedCache cache_on(Device device, int pages) {
  return {{.layers = kLayers,
           .kv_heads = 1,
           .head_dim = kDim,
           .page_size = kPageSize,
           .device = device},
          pages};
}

/// A token's K is its number plus the layer's, in every column, and its V is the negative of that.
void append_tokens(PagedCache& cache, PagedCache::Sequence sequence, const Numbers& tokens) {
  const Array k(DType::float16, {kLayers, std::ssize(tokens), 1, kDim});
  const Array v = k.clone();
  for (int layer = 0; layer < kLayers; ++layer) {
    for (int i = 0; i < std::ssize(tokens); ++i) {
      const auto value = static_cast<float>(tokens[i] + layer);
      k.set_row({layer, i, 0}, std::vector(kDim, value));
      v.set_row({layer, i, 0}, std::vector(kDim, -value));
    }
  }
  cache.append(sequence, k.on(cache.format().device), v.on(cache.format().device));
}

float last_column(const View& pages, std::int64_t page, std::int64_t offset) {
  const auto* row = static_cast<const std::uint16_t*>(pages.data) + page * pages.strides[0] +
                    offset * pages.strides[1];
  std::uint16_t bits = 0;
  copy(pages.device, &bits, row + kDim - 1, sizeof bits);
  return from_bits(pages.dtype, bits);
}

void expect_prefix(PagedCache& cache, PagedCache::Sequence sequence, const Numbers& tokens) {
  const PagedCache::Step step = cache.extend(Numbers{sequence}, Numbers{0});
  for (int layer = 0; layer < kLayers; ++layer) {
    for (int i = 0; i < std::ssize(tokens); ++i) {
      const int page = step.block_table.at(i / kPageSize);
      EXPECT_EQ(last_column(cache.k_cache(layer), page, i % kPageSize), tokens[i] + layer);
      EXPECT_EQ(last_column(cache.v_cache(layer), page, i % kPageSize), -tokens[i] - layer);
    }
  }
}

ON_EVERY_KERNEL(Pages);

TEST_P(Pages, AForkCopiesOnlyThePartialPageAndSurvivesGrowth) {
  PagedCache cache = cache_on(device(), 3);
  const auto parent = cache.add();
  append_tokens(cache, parent, {10, 20, 30, 40, 50, 60});
  const auto child = cache.fork(parent, 5);
  append_tokens(cache, child, {70, 80});
  append_tokens(cache, parent, {90});
  EXPECT_EQ(cache.used_pages(), 3);
  EXPECT_THROW(append_tokens(cache, child, {1, 2}), CacheFull);
  cache.reserve(5);
  append_tokens(cache, child, {100, 110});
  expect_prefix(cache, parent, {10, 20, 30, 40, 50, 60, 90});
  expect_prefix(cache, child, {10, 20, 30, 40, 50, 70, 80, 100, 110});
}

TEST_P(Pages, OneStepCopiesForMoreForksThanOneLaunchTakes) {
  constexpr int kForks = 260;
  PagedCache cache = cache_on(device(), kForks);
  Numbers sequences{cache.add()};
  append_tokens(cache, sequences[0], {10, 20});
  while (sequences.size() < kForks) sequences.push_back(cache.fork(sequences[0]));
  const PagedCache::Step step = cache.extend(sequences, Numbers(kForks, 1));
  EXPECT_EQ(cache.used_pages(), kForks);
  for (const auto sequence : sequences) expect_prefix(cache, sequence, {10, 20});
  EXPECT_EQ(step.positions, Numbers(kForks, 2));
}

TEST_P(Pages, AStepIsABatchForAttention) {
  PagedCache cache = cache_on(device(), 4);
  const auto first = cache.add();
  append_tokens(cache, first, {10, 20, 30, 40, 50});
  cache.remember(first, Numbers{1, 2, 3, 4, 5});
  const PagedCache::Step step =
      cache.extend(Numbers{first, cache.add(Numbers{1, 2, 3, 4, 9})}, Numbers{1, 1});
  const Array zeros = Array::of(DType::float16, {2, 1, kDim}, std::vector(2 * kDim, 0.0));
  const View nothing = zeros.on(device());
  const Array out(DType::float32, {2, 1, kDim});
  paged_attention({.q = nothing,
                   .k_cache = cache.k_cache(0),
                   .v_cache = cache.v_cache(0),
                   .appended = Inputs::Appended{nothing, nothing}},
                  step.batch(), {out.on(device())});
  out.fetch();
  EXPECT_NEAR(out.get({0, 0, 0}), -150.0 / 6, 1e-4);
  EXPECT_NEAR(out.get({1, 0, 0}), -100.0 / 5, 1e-4);
}

}  // namespace
}  // namespace trunkline::test
