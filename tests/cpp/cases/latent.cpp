// Latent attention (MLA). A row costs four times what one of dim 128 does, so the cases are short,
// and most have one precision.
#include <cmath>
#include <string>
#include <utility>

#include "cases/cases.h"

namespace trunkline::test {
namespace {

using std::to_string;

constexpr Dims kDeepSeek{576, 512, Cache::latent};
constexpr Dims kDeepSeekApart{576, 512, Cache::rope_apart};
constexpr Dims kSmall{320, 256, Cache::latent};

std::string name_of(Dims dims) {
  return to_string(dims.qk) + "_" + to_string(dims.v) + (dims.rope_apart() > 0 ? "_apart" : "");
}

/// Items of up to 16, up to 32 and more rows, so that each main loop runs.
Case every_loop(std::string name, Dims dims) {
  return {.name = std::move(name),
          .requests = with_queries({1, 4, 7}, lengths({37, 18, 70})),
          .heads = {5, 1},
          .dims = dims};
}

void add_dims(Cases& cases) {
  for (const Dims dims :
       {kDeepSeek, kDeepSeekApart, kSmall, {512, 512, Cache::latent}, {288, 256, Cache::latent}}) {
    cases.push_back(every_loop("dims_" + name_of(dims), dims));
  }
  // These end inside a panel and inside a vector, and the gaps put NaN just after them.
  for (const Dims dims :
       {Dims{272, 264, Cache::latent}, {264, 200, Cache::latent}, {48, 24, Cache::rope_apart}}) {
    cases.push_back(every_loop("odd_dims_" + name_of(dims), dims));
    cases.back().layout = Layout::gapped;
  }
}

void add_heads(Cases& cases) {
  for (const int heads : {1, 3, 16, 17, 32, 33, 64, 65, 97, 128}) {
    cases.push_back({.name = to_string(heads) + "_heads",
                     .requests = lengths({45, 0, 2}),
                     .heads = {heads, 1},
                     .dims = kDeepSeek,
                     .precision = heads % 2 == 0 ? kBf16 : kFp16});
  }
  Case several = every_loop("several_kv_heads", {288, 256, Cache::rope_apart});
  several.heads = {10, 2};
  several.precision = kBf16;
  several.layout = Layout::head_major;
  cases.push_back(several);
}

void add_pages_and_layouts(Cases& cases) {
  const auto add = [&](const std::string& name, Dims dims) -> Case& {
    cases.push_back(every_loop(name, dims));
    cases.back().precision = cases.size() % 2 == 0 ? kBf16 : kFp16;
    return cases.back();
  };
  for (const int size : {1, 23, 64}) add("pages_of_" + to_string(size), kDeepSeek).page_size = size;
  // One misaligned array is enough to take all loads off their fast path.
  add("only_the_rope_misaligned", {320, 256, Cache::rope_apart}).rope_layout = Layout::odd_strides;
  add("reversed", kSmall).layout = Layout::reversed;

  cases.push_back({.name = "nan_in_the_tail",
                   .requests = lengths({13}),
                   .heads = {16, 1},
                   .dims = kDeepSeek,
                   .precision = kFp16,
                   .data = {.q = always(0), .v = [](int token, int /*head*/) { return token; }},
                   .out = always(6),
                   .lse = always(std::log(13))});
}

void add_queries(Cases& cases) {
  // DeepSeek scales by the head dim before absorption, which no array shows.
  const RunOptions scale{.scale = 1 / std::sqrt(192)};
  for (const int heads : {16, 128}) {
    cases.push_back({.name = "scale_and_queries_" + to_string(heads) + "_heads",
                     .requests = with_queries({4, heads == 16 ? 3 : 2, heads == 16 ? 2 : 1},
                                              lengths({4, 65, 4097})),
                     .heads = {heads, 1},
                     .dims = kDeepSeek,
                     .page_size = 64,
                     .run = scale,
                     .precision = kBf16,
                     .large = true});
  }
  cases.push_back({.name = "scale_and_queries",
                   .requests = with_queries({4, 3, 2, 1}, lengths({4, 65, 33, 400})),
                   .heads = {16, 1},
                   .dims = kDeepSeek,
                   .page_size = 64,
                   .run = scale,
                   .precision = kBf16});
  cases.push_back({.name = "more_queries_than_keys_and_a_window",
                   .requests = with_queries({9, 8, 3}, lengths({2, 100, 90})),
                   .heads = {5, 1},
                   .dims = kSmall,
                   .plan = {.window = {40, 0}},
                   .precision = kFp16});
}

void add_schedules(Cases& cases) {
  cases.push_back(
      {.name = "shared_forest",
       .requests = shuffled(behind(208, lengths({0, 5, -20}) + behind(170, lengths({1, 30, 9}))) +
                            lengths({45})),
       .heads = {6, 1},
       .dims = kDeepSeek,
       .precision = kBf16,
       .must_share = true});
  cases.push_back({.name = "uneven_lengths_cut_in_parts",
                   .requests = with_queries({1, 1, 12, 1}, lengths({1, 500, 130, 0})),
                   .heads = {3, 1},
                   .dims = kSmall,
                   .plan = {.num_splits = 3},
                   .precision = kFp16,
                   .fp32_out = true});
  // On one SM, items for one group (12 rows), for both (24) and for the wide loop (36) follow each
  // other in every order, and each kind reuses the memory of the others' Q. The long narrow ones
  // are still running when a wide one is handed over.
  cases.push_back(
      {.name = "narrow_and_wide_items_in_one_share",
       .requests = with_queries({1, 3, 1, 1, 3, 3, 2, 3, 2, 2, 1, 2, 1, 1, 3},
                                lengths({9, 5, 200, 3, 40, 7, 70, 4, 8, 33, 6, 5, 9, 170, 3})),
       .heads = {12, 1},
       .dims = kSmall,
       .precision = kBf16});
  // Warps that divide a row's columns all fold its stored softmax, which one of them replaces. The
  // window leaves some rows nothing of a chunk.
  cases.push_back({.name = "chunks_folded_into_one_state",
                   .requests = with_queries({20, 1}, lengths({530, 300})),
                   .heads = {1, 1},
                   .dims = kSmall,
                   .plan = {.window = {265, 0}, .batch_invariant = true},
                   .precision = kFp16,
                   .fp32_out = true});
}

}  // namespace

Cases latent_cases() {
  Cases cases;
  add_dims(cases);
  add_heads(cases);
  add_pages_and_layouts(cases);
  add_queries(cases);
  add_schedules(cases);
  return cases;
}

}  // namespace trunkline::test
