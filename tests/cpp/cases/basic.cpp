// Attention without the optional features: sharing, masks, numerics, pages, shapes and sizes.
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

#include "cases/cases.h"

namespace trunkline::test {
namespace {

using std::to_string;

/// Has shared and private ranges that end inside pages, and a request outside the tree.
Requests small_forest() {
  return shuffled(behind(300, lengths({1, 37}) + behind(150, lengths({0, 20, 70}))) +
                  lengths({45}));
}

Cases sharing() {
  return {
      {.name = "same_page_at_another_position",
       .requests = {table({5, 6, 7}, 48), table({6, 5, 8}, 48)},
       .plan = {.window = {23, 0}}},
      ramp({.name = "same_page_under_another_length",
            .requests = {table({3, 4}, 20), table({3, 4}, 30)},
            .out = per_token({9.5, 14.5}),
            .lse = per_token({std::log(20), std::log(30)})}),
      {.name = "shuffled_among_strangers",
       .requests = shuffled(behind(256, lengths({1, 2, 9, 16, 17, 30, 33, 64})) +
                            lengths({7, 40, 256, 257, 100, 300, 16})),
       .must_share = true},
      {.name = "tables_meet_again_after_differing",
       .requests = {table({1, 2, 3}, 48), table({1, 9, 3}, 48)}},
      {.name = "large_pages_meet_again_after_differing",
       .requests = {table({1, 2, 3}, 1536), table({1, 9, 3}, 1536), table({4, 2, 3}, 1536)},
       .dims = {64},
       .page_size = 512},
      ramp({.name = "queries_inside_the_shared_part",
            .requests = {table({3, 4}, 32, 4), table({3, 4}, 32, 4)},
            .out = per_token({14, 14.5, 15, 15.5, 14, 14.5, 15, 15.5})}),
      {.name = "queries_inside_a_long_shared_part",
       .requests = with_queries({40, 4, 1, 19}, behind(1280, lengths({0, 0, 3, 10}))),
       .must_share = true},
      ramp({.name = "no_private_part",
            .requests = {table({1, 2}, 32), table({1, 2}, 32), table({1, 2, 3}, 33)},
            .out = per_token({15.5, 15.5, 16})}),
      {.name = "prefill_chunks_on_one_prefix",
       .requests = with_queries({16, 20, 17, 24}, behind(1024, copies(4, 30))),
       .heads = {1, 1},
       .dims = {32},
       .must_share = true},
      {.name = "many_requests_on_a_short_trunk",
       .requests = behind(128, copies(128, 1)),
       .heads = {8, 1},
       .precision = kBf16,
       .must_find = true},
      {.name = "identical_requests", .requests = behind(500, copies(6, 0)), .must_share = true},
      {.name = "requests_end_inside_the_trunk",
       .requests = behind(640, lengths({-639, -300, -299, -17, -1, 0, 5})),
       .must_share = true},
      ramp({.name = "window_over_the_trunk",
            .requests = behind(64, lengths({6, 26, 136})),
            .plan = {.window = {31, 0}},
            .out = per_token({53.5, 73.5, 183.5}),
            .lse = always(std::log(32))}),
      {.name = "windows_start_apart_in_a_long_trunk",
       .requests = behind(900, lengths({1, 2, 15, 16, 90, 300, 700})),
       .plan = {.window = {599, 0}},
       .must_share = true},
      {.name = "one_page_repeated",
       .requests = {table({2, 2, 2}, 48), table({2, 2, 2}, 48)},
       .data = {.q = always(0), .v = [](int token, int /*head*/) { return token % 16; }},
       .out = always(7.5),
       .lse = always(std::log(48))},
      {.name = "turned_off", .requests = small_forest(), .plan = {.share = false}},
      {.name = "binary_tree",
       .requests = shuffled(tree(2, {256, 130, 200, 128, 11})),
       .dims = {64},
       .must_share = true},
      {.name = "two_trees",
       .requests = shuffled(tree(3, {300, 170, 5}) + tree(5, {400, 33})),
       .dims = {64},
       .must_share = true},
      {.name = "comb_of_single_pages",
       .requests = shuffled(comb(70, 16, 3)),
       .heads = {2, 1},
       .dims = {32}},
      {.name = "deep_comb",
       .requests = shuffled(comb(150, 128, 5)),
       .heads = {2, 1},
       .dims = {16},
       .precision = kBf16,
       .must_share = true,
       .large = true},
      {.name = "long_request_among_sharers",
       .requests = shuffled(behind(4096, lengths({904}) + copies(7, 20)) + copies(56, 30)),
       .precision = kBf16,
       .must_share = true},
  };
}

Cases masks() {
  Cases cases{
      ramp({.name = "more_queries_than_keys",
            .requests = {{.length = 2, .queries = 5}},
            .out = per_token({0, 0, 0, 0, 0.5}),
            .lse = per_token({kEmpty, kEmpty, kEmpty, 0, std::log(2)})}),
      ramp({.name = "nan_outside_the_window",
            .requests = lengths({100}),
            .plan = {.window = {9, 0}},
            .unused_page_id = -1,
            .out = always(94.5)}),
      ramp({.name = "wholly_masked_tiles",
            .requests = {{.length = 640, .queries = 640}},
            .plan = {.window = {9, 0}},
            .out = [](int token, int /*head*/) { return token < 9 ? token / 2.0 : token - 4.5; }}),
      {.name = "prefill_beside_decode",
       .requests = with_queries({150, 1, 0, 33}, lengths({150, 200, 60, 170})),
       .dims = {64}},
      {.name = "no_queries_at_all", .requests = with_queries({0}, lengths({20, 30}))},
      {.name = "window_wider_than_an_int",
       .requests = with_queries({3}, lengths({40})),
       .plan = {.causal = false,
                .window = {std::numeric_limits<std::int64_t>::max(), std::int64_t{1} << 32}}},
  };
  for (const auto& [left, mean] : {std::pair{3, 7.5}, {0, 9.0}, {4096, 4.5}}) {
    cases.push_back(ramp({.name = "window_edge_" + to_string(left),
                          .requests = lengths({10}),
                          .plan = {.window = {left, 0}},
                          .out = always(mean)}));
  }
  const std::pair<const char*, PlanOptions> options[] = {
      {"causal", {}},
      {"not_causal", {.causal = false}},
      {"window_on_both_sides", {.causal = false, .window = {200, 3}}},
      {"window_on_the_right", {.causal = false, .window = {-1, 2}}},
      {"causal_overrides_the_right_window", {.window = {330, 5}}},
      {"narrow_window_cut_in_parts", {.window = {4, 0}, .num_splits = 5}},
  };
  for (const auto& [name, plan] : options) {
    cases.push_back({.name = name,
                     .requests = with_queries({1, 7, 2, 0, 18}, small_forest()),
                     .dims = {64},
                     .plan = plan});
  }
  return cases;
}

Cases numerics() {
  Cases cases{
      {.name = "lse_is_a_natural_log",
       .requests = lengths({8}),
       .data = {.q = always(0)},
       .lse = always(std::log(8))},
      {.name = "lse_includes_the_scale",
       .requests = lengths({1}),
       .run = {.scale = 0.3},
       .data = {.q = always(10.0 / 128), .k = always(1)},
       .lse = always(3)},
      {.name = "scores_overflow_fp16",
       .requests = lengths({64}),
       .precision = kFp16,
       .data = {always(32), always(32), position},
       .out = always(31.5)},
      {.name = "very_negative_scores_are_not_masked",
       .requests = lengths({20}),
       .data = {always(64), always(-128), position},
       .out = always(9.5),
       .lse = always(-92678.9)},
      {.name = "sharp_softmax", .requests = small_forest(), .run = {.scale = 1}},
      {.name = "zero_scale", .requests = small_forest(), .dims = {64}, .run = {.scale = 0}},
      {.name = "negative_scale", .requests = small_forest(), .dims = {64}, .run = {.scale = -0.1}},
      {.name = "fp32_output", .requests = small_forest(), .fp32_out = true},
  };
  for (const int slope : {1, -1}) {
    cases.push_back(
        {.name = slope > 0 ? "maximum_keeps_rising" : "maximum_comes_first",
         .requests = behind(512, copies(5, 200)),
         .dims = {64},
         .data = {.q = always(slope), .k = [](int token, int /*head*/) { return token / 32.0; }}});
  }
  for (const int splits : {1, 8}) {
    cases.push_back({.name = "sum_overflows_fp16_splits_" + to_string(splits),
                     .requests = lengths({4096}),
                     .plan = {.num_splits = splits},
                     .precision = kFp16,
                     .data = {.q = always(0), .v = always(60000)},
                     .out = always(60000)});
  }
  return cases;
}

Cases splits() {
  Cases cases;
  for (const int count : {1, 2, 16, 32, 128}) {
    cases.push_back({.name = "unshared_" + to_string(count),
                     .requests = lengths({1, 4096}),
                     .heads = {16, 8},
                     .plan = {.num_splits = count},
                     .precision = kBf16});
    cases.push_back({.name = "shared_" + to_string(count),
                     .requests = small_forest(),
                     .dims = {64},
                     .plan = {.num_splits = count},
                     .fp32_out = count == 2});
  }
  return cases;
}

Cases pages() {
  Cases cases{
      ramp({.name = "nan_in_the_tail", .requests = lengths({13}), .out = always(6)}),
      {.name = "empty_requests", .requests = lengths({5, 0, 9, 0})},
      {.name = "table_of_width_zero", .requests = lengths({0, 0, 0})},
      {.name = "batch_of_zero"},
      {.name = "int64_tables", .requests = small_forest(), .index_dtype = DType::int64},
      {.name = "tables_on_the_host",
       .requests = with_queries({2, 1}, small_forest()),
       .tables_on_host = true},
      {.name = "csr", .requests = small_forest(), .csr = true, .must_share = true},
      {.name = "csr_of_single_tokens_on_the_host",
       .requests = with_queries({2, 1, 0}, small_forest() + lengths({0, 0, 3})),
       .dims = {64},
       .page_size = 1,
       .plan = {.window = {400, 0}},
       .layout = Layout::gapped,
       .tables_on_host = true,
       .csr = true},
      {.name = "csr_with_no_entries", .requests = lengths({0, 0}), .csr = true},
      {.name = "q_padded_past_the_offsets",
       .requests = with_queries({2, 1}, small_forest()),
       .dims = {64},
       .plan = {.capacity = Capacity{10, 20}},
       .padded_to = {.requests = 8, .query_tokens = 20}},
      {.name = "q_of_nothing_but_padding",
       .plan = {.capacity = Capacity{2, 5}},
       .padded_to = {.requests = 2, .query_tokens = 5}},
  };
  for (const auto& [name, id] :
       {std::pair{"minus_one", -1}, {"int_max", std::numeric_limits<int>::max()}, {"zero", 0}}) {
    cases.push_back({.name = std::string("table_padded_with_") + name,
                     .requests = lengths({16, 17, 129}),
                     .unused_page_id = id});
  }
  for (const int size : {1, 3, 8, 16, 48, 256, 512}) {
    cases.push_back({.name = "lengths_around_three_of_" + to_string(size),
                     .requests = lengths({3 * size - 1, 3 * size, 3 * size + 1}),
                     .page_size = size});
    cases.push_back({.name = "shared_of_" + to_string(size),
                     .requests = behind(523, copies(18, 7) + lengths({-100, 130})),
                     .dims = {64},
                     .page_size = size,
                     .must_share = true});
    cases.push_back({.name = "window_starts_inside_one_of_" + to_string(size),
                     .requests = with_queries({1, 6}, lengths({700, 333})),
                     .heads = {8, 4},
                     .dims = {64},
                     .page_size = size,
                     .plan = {.window = {141, 0}}});
  }
  return cases;
}

Cases heads() {
  Cases cases;
  for (const Heads count : {Heads{28, 4}, {24, 4}, {40, 8}, {64, 4}, {71, 1}}) {
    cases.push_back(
        {.name = "find_their_kv_head_" + to_string(count.q) + "_" + to_string(count.kv),
         .requests = behind(256, lengths({3, 40})),
         .heads = count,
         .data = {.v = [](int /*token*/, int kv_head) { return kv_head; }},
         .out = [ratio = count.q / count.kv](int /*token*/, int head) { return head / ratio; }});
  }
  // Few rows on many KV heads: a GPU takes several heads in one item, and the last group is short.
  for (const Heads count : {Heads{1, 1},
                            {3, 3},
                            {8, 4},
                            {15, 5},
                            {56, 7},
                            {32, 8},
                            {81, 9},
                            {48, 3},
                            {51, 3},
                            {17, 17},
                            {32, 32}}) {
    cases.push_back({.name = to_string(count.q) + "_on_" + to_string(count.kv),
                     .requests = lengths({1, 15, 64, 97}) + behind(272, lengths({0, 33})),
                     .heads = count,
                     .dims = {64}});
  }
  return cases;
}

/// Items of 1 to 16, 17 to 64 and more rows, so that each main loop runs.
Case every_loop(std::string name, Dims dims) {
  return {.name = std::move(name),
          .requests = behind(208, copies(15, 3) + behind(144, copies(6, 18))) + lengths({77}),
          .heads = {12, 3},
          .dims = dims,
          .must_share = true};
}

Cases dims() {
  Cases cases;
  const auto add = [&](Dims dims, Layout layout) {
    cases.push_back(every_loop(to_string(dims.qk) + "_" + to_string(dims.v), dims));
    cases.back().layout = layout;
  };
  // Gaps put NaN just after each row. Without them, a row ends at the end of the allocation.
  for (const Dims dims : {Dims{40}, {72}, {96}, {256}, {192, 128}, {8, 256}, {256, 8}}) {
    add(dims, Layout::gapped);
  }
  for (const Dims dims : {Dims{8}, {64}, {128}, {192}, {248}, {64, 136}}) {
    add(dims, Layout::token_major);
  }
  for (int dim = 8; dim <= 256; dim += 8) {
    cases.push_back({.name = "sweep_" + to_string(dim),
                     .requests = with_queries({1, 9}, lengths({37, 70})),
                     .heads = {6, 3},
                     .dims = {dim, 264 - dim}});
  }
  return cases;
}

Cases layouts() {
  Cases cases;
  const auto add = [&](const std::string& name, Layout k_layout, Layout v_layout) {
    for (const Dims dims : {Dims{64}, {72, 40}}) {
      Case spec = every_loop(name + "_dim_" + to_string(dims.qk), dims);
      spec.requests.back().queries = 2;
      spec.layout = k_layout;
      spec.v_layout = v_layout;
      cases.push_back(spec);
    }
  };
  for (const auto& [name, layout] : {std::pair{"head_major", Layout::head_major},
                                     {"interleaved", Layout::interleaved},
                                     {"fused", Layout::fused},
                                     {"gapped", Layout::gapped},
                                     {"reversed", Layout::reversed},
                                     {"shifted", Layout::shifted},
                                     {"odd_strides", Layout::odd_strides}}) {
    add(name, layout, layout);
  }
  add("only_v_head_major", Layout::token_major, Layout::head_major);
  add("only_v_misaligned", Layout::token_major, Layout::odd_strides);
  return cases;
}

Cases rows() {
  Cases cases;
  for (const int count :
       {2, 3, 5, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 193, 257, 300}) {
    cases.push_back({.name = to_string(count) + "_on_a_trunk",
                     .requests = behind(400, copies(count - 1, 0) + lengths({5})),
                     .heads = {1, 1},
                     .dims = {64},
                     .must_share = true});
  }
  Requests every_count;
  for (int count = 1; count <= 300; ++count) {
    every_count = std::move(every_count) + behind(160, copies(count, 0));
  }
  cases.push_back({.name = "every_count_to_300",
                   .requests = every_count,
                   .heads = {1, 1},
                   .dims = {8},
                   .precision = kBf16,
                   .must_share = true,
                   .large = true});
  // A CPU's threads claim such small queued items several at a time.
  Requests short_prompts;
  for (int tokens = 16; tokens < 60; ++tokens) {
    short_prompts =
        std::move(short_prompts) + with_queries({tokens}, lengths({tokens + tokens % 3}));
  }
  cases.push_back({.name = "many_short_prompts",
                   .requests = shuffled(short_prompts),
                   .heads = {3, 3},
                   .dims = {24},
                   .large = true});
  return cases;
}

Cases sizes() {
  std::vector<int> every_length(270);
  std::iota(every_length.begin(), every_length.end(), 0);
  return {
      {.name = "every_length_to_269",
       .requests = shuffled(lengths(every_length)),
       .heads = {3, 3},
       .dims = {16},
       .precision = kFp16},
      {.name = "many_items_of_each_kind_per_worker",
       .requests = shuffled(with_queries({1, 1, 9, 1, 1, 1, 40}, tree(12, {128, 144, 21}))),
       .heads = {6, 3},
       .dims = {16},
       .precision = kBf16,
       .must_share = true},
      // A CPU's wide loop fetches ahead into the next item, but has no room to list all its heads.
      {.name = "wide_item_before_a_narrow_one_of_many_heads",
       .requests = with_queries({20, 1}, lengths({20, 100})),
       .heads = {32, 32},
       .dims = {16},
       .precision = kBf16,
       .layout = Layout::gapped},
      {.name = "70000_requests_of_one_key",
       .requests = copies(70000, 1),
       .heads = {1, 1},
       .dims = {8},
       .precision = kBf16,
       .large = true},
      {.name = "70000_requests_on_one_page",
       .requests = behind(16, copies(70000, 0)),
       .heads = {1, 1},
       .dims = {8},
       .precision = kBf16,
       .large = true},
      {.name = "528_requests_of_64_heads",
       .requests = behind(128, copies(528, 2)),
       .heads = {64, 4},
       .dims = {16},
       .precision = kFp16,
       .large = true},
      {.name = "long_sums_of_one_sign",
       .requests = copies(2, 32768),
       .heads = {8, 2},
       .dims = {16},
       .plan = {.num_splits = 1},
       .precision = kFp32,
       .data = {.v = [](int token, int head) { return 3 + std::sin(token * 1.7 + head); }},
       .large = true},
      {.name = "long_context",
       .requests = behind(40000, lengths({1, 500, 30000})),
       .heads = {4, 1},
       .dims = {64},
       .precision = kBf16,
       .must_share = true,
       .large = true},
  };
}

}  // namespace

Groups basic_cases() {
  return {{"sharing", sharing()}, {"mask", masks()},     {"numerics", numerics()},
          {"splits", splits()},   {"pages", pages()},    {"heads", heads()},
          {"dims", dims()},       {"layout", layouts()}, {"rows", rows()},
          {"size", sizes()}};
}

}  // namespace trunkline::test
