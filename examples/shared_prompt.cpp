// One decode step of three requests that begin with the same prompt.
#include <trunkline/trunkline.h>

#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

namespace tl = trunkline;

int main() {
  constexpr std::int64_t kRequests = 3, kHeads = 8, kKvHeads = 2, kDim = 64;
  constexpr std::int64_t kPages = 5, kPageSize = 256;

  // Pages 0 and 1 hold the prompt. The table is all that trunkline needs to see that.
  const std::vector<std::int32_t> block_table{0, 1, 2, 0, 1, 3, 0, 1, 4};
  const std::vector<std::int32_t> seq_lens{520, 600, 768};

  // With equal keys, attention is the mean of the values: here, of the page numbers.
  constexpr std::int64_t kPageElements = kPageSize * kKvHeads * kDim;
  const std::vector<float> q(kRequests * kHeads * kDim, 1);
  const std::vector<float> k(kPages * kPageElements, 1);
  std::vector<float> v;
  for (int page = 0; page < kPages; ++page) {
    v.insert(v.end(), kPageElements, static_cast<float>(page));
  }
  std::vector<float> out(q.size());

  using enum tl::DType;
  const tl::Inputs inputs{
      .q = tl::View::contiguous(q.data(), float32, {kRequests, kHeads, kDim}),
      .k_cache = tl::View::contiguous(k.data(), float32, {kPages, kPageSize, kKvHeads, kDim}),
      .v_cache = tl::View::contiguous(v.data(), float32, {kPages, kPageSize, kKvHeads, kDim})};
  const tl::Batch batch{
      .block_table = tl::View::contiguous(block_table.data(), int32, {kRequests, 3}),
      .seq_lens = tl::View::contiguous(seq_lens.data(), int32, {kRequests})};

  // Plan once per step, and run once per layer.
  tl::Plan plan(inputs, batch);
  plan.run(inputs, {tl::MutableView::contiguous(out.data(), float32, {kRequests, kHeads, kDim})});

  constexpr double kMeanPage = (0 + 1 + 4) / 3.0;
  std::cout << plan.describe() << "\nThe last request gets " << out.back() << ", the mean of pages "
            << "0, 1 and 4.\n";
  return std::abs(out.back() - kMeanPage) < 1e-5 ? 0 : 1;
}
