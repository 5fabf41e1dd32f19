// Arrays of several GiB, where byte and element offsets pass 2^31 and 2^32.
#include <sys/mman.h>

#include <utility>

#include "fixture.h"

namespace trunkline::test {
namespace {

constexpr std::int64_t kPageBytes = std::int64_t{16} * 8 * 128 * 2;
constexpr std::int64_t kPages = 262144 + 2;
constexpr std::array kHighPages{65536, 131072, 262144};

/// Unless it is on a real GPU, only the pages that are touched take memory.
std::shared_ptr<void> allocate_sparse(const Backend& backend, std::size_t bytes) {
  if (backend.is_real_gpu()) return allocate(backend.device, bytes);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
  madvise(start, bytes, MADV_NOHUGEPAGE);
#endif
  return {start, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

class HugeCache {
 public:
  explicit HugeCache(const Backend& backend)
      : device_(backend.device), memory_(allocate_sparse(backend, kPages * kPageBytes)) {}

  MutableView view() const {
    return MutableView::contiguous(memory_.get(), DType::bfloat16, {kPages, 16, 8, 128}, device_);
  }

  void write(int page, const Bytes& bytes) { copy(device_, at(page), bytes.data(), kPageBytes); }

  Bytes read(int page) const {
    Bytes bytes(kPageBytes);
    copy(device_, bytes.data(), at(page), kPageBytes);
    return bytes;
  }

 private:
  void* at(int page) const { return static_cast<char*>(memory_.get()) + page * kPageBytes; }

  Device device_;
  std::shared_ptr<void> memory_;
};

/// The 48 tokens of pages 1 to 3 of a contiguous cache.
View as_tokens(const Array& cache, Device device) {
  return View::contiguous(cache.slice(0, 1, 3).on(device).data, cache.dtype(), {48, 8, 128},
                          device);
}

ON_EVERY_BACKEND(Offsets);

TEST_P(Offsets, HighPagesBehaveLikeLowOnes) {
  // 1 and 20 queries, for the narrow and the wide loops.
  const Scenario low({.requests = {{.length = 48, .pages = {1, 2, 3}},
                                   {.length = 48, .queries = 20, .pages = {1, 2, 3}}},
                      .heads = {16, 8},
                      .plan = {.share = false}});
  HugeCache k_cache(GetParam());
  HugeCache v_cache(GetParam());

  // A wrapped offset lands on page 0 or on another of the high pages.
  std::vector<int> bystanders{0, 1};
  std::vector<double> slots;
  for (const int page : kHighPages) {
    bystanders.insert(bystanders.end(), {page - 1, page + 1});
    for (int offset = 0; offset < 16; ++offset) slots.push_back(page * 16 + offset);
  }
  const Bytes poison(kPageBytes, kPoison);
  for (const int page : bystanders) {
    k_cache.write(page, poison);
    v_cache.write(page, poison);
  }

  const Array slot_array = Array::of(DType::int32, {48}, slots);
  append(as_tokens(low.k_cache, device()), as_tokens(low.v_cache, device()), k_cache.view(),
         v_cache.view(), slot_array.on(device()));
  for (const int page : bystanders) {
    EXPECT_TRUE(k_cache.read(page) == poison && v_cache.read(page) == poison) << "page " << page;
  }

  const Result expected = low.run(device());
  for (int column = 0; column < 3; ++column) {
    for (const int row : {0, 1}) low.block_table.set({row, column}, kHighPages.at(column));
  }
  const Result result = low.blank_result();
  paged_attention({low.q.on(device()), k_cache.view(), v_cache.view()}, low.batch(device()),
                  result.on(device()), low.spec.plan);
  result.fetch();
  EXPECT_TRUE(result.same_bits(expected));
  EXPECT_TRUE(matches_reference(low, result));
}

ON_EVERY_KERNEL(GradientOffsets);

TEST_P(GradientOffsets, RowsFarApartBehaveLikeAdjacentOnes) {
  constexpr std::int64_t kTokens = 2100;
  constexpr std::int64_t kStride = 1 << 20;
  constexpr std::int64_t kDim = 8;
  const Training training({.requests = with_queries({2048, 52}, lengths({2048, 52})),
                           .heads = {1, 1},
                           .dims = {kDim},
                           .plan = {.window = {3, 0}},
                           .keys = Keys::packed,
                           .without_lengths = true});
  BackwardCall call(training, device());

  // Each array becomes a few columns of one matrix.
  const std::shared_ptr<void> matrix = allocate_sparse(GetParam(), kTokens * kStride * 2);
  const auto at = [](auto* first, std::int64_t element) {
    return static_cast<std::uint16_t*>(const_cast<void*>(first)) + element;
  };
  const auto copy_rows = [&](const View& to, const View& from) {
    for (std::int64_t token = 0; token < kTokens; ++token) {
      copy(device(), at(to.data, token * to.strides[0]), at(from.data, token * from.strides[0]),
           kDim * 2);
    }
  };
  std::int64_t columns = 0;
  const auto move_apart = [&](auto& view) {
    const View adjacent = view;
    view.data = at(matrix.get(), std::exchange(columns, columns + kDim));
    view.strides[0] = kStride;
    copy_rows(view, adjacent);
  };
  const Gradients adjacent = call.gradients;
  auto& [d_q, d_k, d_v, d_sinks] = call.gradients;
  for (View* view : {&call.inputs.q, &call.inputs.k_cache, &call.inputs.v_cache, &call.upstream.out,
                     &call.upstream.d_out}) {
    move_apart(*view);
  }
  for (MutableView* view : {&d_q, &d_k, &d_v}) move_apart(*view);
  call();
  copy_rows(adjacent.d_q, d_q);
  copy_rows(adjacent.d_k, d_k);
  copy_rows(adjacent.d_v, d_v);
  EXPECT_TRUE(matches_reference(training, call.derived.fetch(), device()));
}

}  // namespace
}  // namespace trunkline::test
