// A group of cases for each optional feature. `random_mix` combines them.
#include <cmath>
#include <string>
#include <utility>

#include "cases.h"

namespace trunkline::test {
namespace {

using std::to_string;

constexpr Dims kLatent{320, 256, Cache::latent};
constexpr Dims kLatentApart{320, 256, Cache::rope_apart};

/// Its trunk is for the wide loop, and the rest for both.
Requests on_a_trunk() {
  return with_queries({1, 19, 3, 1}, behind(272, lengths({3, 40, 9, 30})) + lengths({70}));
}

/// Gives the case a batch with items for each main loop.
Case in_every_loop(Case spec, Dims dims = {32}) {
  spec.dims = dims;
  spec.requests = dims.is_latent() ? with_queries({1, 6, 17}, lengths({70, 18, 37})) : on_a_trunk();
  spec.heads = dims.is_latent() ? Heads{4, 1} : Heads{12, 3};
  return spec;
}

/// Adds the case in every loop, in one that is cut, and on a latent.
void add_everywhere(Cases& cases, const Case& like) {
  const auto add = [&](const char* suffix, Dims dims) -> Case& {
    cases.push_back(in_every_loop(like, dims));
    cases.back().name += suffix;
    return cases.back();
  };
  add("in_every_loop", {32});
  add("in_splits", {16}).plan.num_splits = 3;
  add("on_a_latent", kLatent).precision = like.fp8 ? kBf16OverFp8 : kBf16;
}

Cases dense() {
  Cases cases{
      {.name = "without_any_array",
       .requests = with_queries({37}, copies(2, 70)),
       .heads = {4, 2},
       .dims = {32},
       .plan = {.causal = false},
       .keys = Keys::dense,
       .without_lengths = true,
       .sequences = true},
      {.name = "transposed_causal_prefill",
       .requests = with_queries({150}, copies(2, 150)),
       .heads = {4, 2},
       .dims = {64},
       .keys = Keys::dense,
       .without_lengths = true,
       .sequences = true,
       .layout = Layout::head_major},
      {.name = "decode", .requests = lengths({5, 0, 200, 129}), .dims = {64}, .keys = Keys::dense},
      {.name = "of_no_keys",
       .requests = with_queries({3}, copies(2, 0)),
       .keys = Keys::dense,
       .without_lengths = true,
       .sequences = true},
      {.name = "of_no_requests", .keys = Keys::dense, .without_lengths = true, .sequences = true},
  };
  add_everywhere(cases, {.keys = Keys::dense});
  return cases;
}

Cases packed() {
  Cases cases{
      {.name = "without_lengths",
       .requests = with_queries({7, 0, 70, 2}, lengths({7, 12, 131, 0})),
       .heads = {4, 2},
       .dims = {64},
       .keys = Keys::packed,
       .without_lengths = true},
      {.name = "of_no_keys",
       .requests = copies(2, 0),
       .keys = Keys::packed,
       .without_lengths = true},
      in_every_loop(
          {.name = "with_its_rotary_part_apart", .keys = Keys::packed, .precision = kFp16},
          kLatentApart),
  };
  add_everywhere(cases, {.keys = Keys::packed});
  return cases;
}

Cases sequences() {
  Cases cases{
      {.name = "of_no_tokens", .requests = with_queries({0}, copies(2, 9)), .sequences = true},
      in_every_loop({.name = "transposed_with_its_rotary_part_apart",
                     .sequences = true,
                     .precision = kBf16,
                     .layout = Layout::head_major},
                    kLatentApart),
  };
  // In all but the first, the strides of batch and seq do not merge.
  for (const auto& [name, layout] : {std::pair{"contiguous", Layout::token_major},
                                     {"transposed", Layout::head_major},
                                     {"gapped", Layout::gapped}}) {
    cases.push_back({.name = name,
                     .requests = with_queries({5}, behind(272, lengths({5, 9, 30, 7}))),
                     .heads = {6, 3},
                     .dims = {32},
                     .sequences = true,
                     .layout = layout,
                     .must_find = true});
  }
  return cases;
}

Cases seqused() {
  const Requests requests = with_unused_queries({2, 0, 30}, on_a_trunk()) +
                            Requests{{.length = 9, .queries = 0, .unused_queries = 3}};
  return {
      ramp({.name = "aligns_the_last_real_query",
            .requests = {{.length = 10, .queries = 2, .unused_queries = 2}},
            .out = per_token({4, 4.5})}),
      {.name = "on_a_trunk",
       .requests = requests,
       .heads = {6, 3},
       .dims = {32},
       .must_find = true},
      {.name = "rows_get_no_sink_logit",
       .requests = requests,
       .heads = {2, 1},
       .dims = {16},
       .plan = {.num_splits = 2},
       .scoring = {.sink_logits = always(1)}},
  };
}

Cases left_pad() {
  Cases cases{
      ramp({.name = "hides_nan",
            .requests = with_left_pad({7}, lengths({40})),
            .out = always(23),
            .lse = always(std::log(33))}),
      ramp({.name = "is_not_counted_by_chunks",
            .requests = with_left_pad({7}, lengths({40})),
            .plan = {.attention_chunk = 10},
            .out = always(31)}),
      {.name = "of_everything", .requests = with_left_pad({40, 3}, copies(2, 40)), .dims = {16}},
      {.name = "alike_on_a_trunk",
       .requests = with_left_pad({21}, behind(512, copies(6, 9))),
       .heads = {4, 1},
       .dims = {32},
       .must_share = true},
      {.name = "unlike_on_the_same_pages",
       .requests = with_left_pad({21, 0, 16, 22}, on_a_trunk()),
       .heads = {6, 3},
       .dims = {32},
       .plan = {.window = {270, 0}}},
  };
  cases.front().data.v = [](int token, int /*head*/) { return token + 7; };
  for (const auto& [name, keys] : {std::pair{"dense", Keys::dense}, {"packed", Keys::packed}}) {
    cases.push_back({.name = name,
                     .requests = with_left_pad({5, 67}, on_a_trunk()),
                     .heads = {4, 1},
                     .dims = {64},
                     .keys = keys});
  }
  return cases;
}

Cases batch_index() {
  Cases cases;
  for (const auto& [name, keys] : {std::pair{"dense", Keys::dense}, {"paged", Keys::paged}}) {
    cases.push_back(
        {.name = std::string("repeats_share_") + name,
         .requests = shuffled(behind(520, lengths({0, 0, -3, -40, 0, -200})) + lengths({33, 0})),
         .heads = {4, 1},
         .dims = {32},
         .keys = keys,
         .batch_index = true,
         .must_share = true});
  }
  cases.push_back({.name = "without_lengths",
                   .requests = behind(512, copies(5, 0)) + lengths({512}),
                   .heads = {4, 1},
                   .dims = {32},
                   .keys = Keys::dense,
                   .without_lengths = true,
                   .batch_index = true,
                   .must_share = true});
  return cases;
}

Cases sink_tokens() {
  Cases cases{
      ramp({.name = "behind_a_window",
            .requests = lengths({100}),
            .plan = {.window = {3, 0}, .sink_tokens = 4},
            .out = always(49.5),
            .lse = always(std::log(8))}),
      ramp({.name = "count_once_inside_the_window",
            .requests = lengths({6}),
            .plan = {.window = {3, 0}, .sink_tokens = 4},
            .out = always(2.5),
            .lse = always(std::log(6))}),
      ramp({.name = "keep_the_right_edge",
            .requests = {{.length = 3, .queries = 4}},
            .plan = {.window = {0, 0}, .sink_tokens = 8},
            .out = per_token({0, 0, 0.5, 1}),
            .lse = per_token({kEmpty, 0, std::log(2), std::log(3)})}),
      ramp({.name = "behind_a_chunk",
            .requests = lengths({42}),
            .plan = {.sink_tokens = 2, .attention_chunk = 20},
            .out = always(20.5)}),
      {.name = "are_shared",
       .requests = behind(512, copies(6, 60)),
       .heads = {4, 1},
       .dims = {32},
       .plan = {.window = {20, 0}, .sink_tokens = 500},
       .must_share = true},
      in_every_loop({.name = "wider_than_an_int",
                     .plan = {.window = {5, 0}, .sink_tokens = std::int64_t{1} << 40},
                     .precision = kBf16},
                    {16}),
  };
  add_everywhere(cases, {.plan = {.window = {50, 0}, .sink_tokens = 5}});
  return cases;
}

Cases chunks() {
  Cases cases{
      ramp({.name = "causal",
            .requests = {{.length = 10, .queries = 4}},
            .plan = {.attention_chunk = 4},
            .out = per_token({5, 5.5, 8, 8.5})}),
      ramp({.name = "not_causal",
            .requests = {{.length = 10, .queries = 4}},
            .plan = {.causal = false, .attention_chunk = 4},
            .out = per_token({5.5, 5.5, 8.5, 8.5})}),
      ramp({.name = "before_the_first_key",
            .requests = {{.length = 2, .queries = 3}},
            .plan = {.causal = false, .attention_chunk = 4},
            .out = per_token({0, 0.5, 0.5}),
            .lse = per_token({kEmpty, std::log(2), std::log(2)})}),
      ramp({.name = "wider_than_an_int",
            .requests = lengths({10}),
            .plan = {.attention_chunk = (std::int64_t{1} << 32) + 2},
            .out = always(4.5)}),
      {.name = "in_a_windowed_prefill",
       .requests = {{.length = 300, .queries = 290}},
       .heads = {2, 1},
       .dims = {32},
       .plan = {.causal = false, .window = {70, 9}, .attention_chunk = 100}},
  };
  add_everywhere(cases, {.plan = {.attention_chunk = 150}});
  return cases;
}

Cases pack_gqa() {
  Cases cases{
      in_every_loop({.name = "on", .plan = {.pack_gqa = true}, .precision = kBf16}),
      in_every_loop({.name = "off_with_arrays_for_each_head",
                     .plan = {.pack_gqa = false},
                     .scoring = {.alibi_slopes = {scattered(0, 0.1)},
                                 .k_scale = {scattered(0.5, 2)},
                                 .v_scale = {scattered(1, 3)},
                                 .sink_logits = scattered(0, 5)},
                     .append = Appending{.rotary_dim = 16},
                     .precision = kFp16}),
  };
  add_everywhere(cases, {.name = "off_", .plan = {.pack_gqa = false}});
  return cases;
}

Cases softcap() {
  Cases cases{
      {.name = "does_not_overflow",
       .requests = lengths({2}),
       .run = {.scale = 1, .softcap = 50},
       .data = {.q = always(10000.0 / 128 / 5), .k = per_token({5, -5}), .v = per_token({1, 3})},
       .out = always(1),
       .lse = always(50)},
      ramp({.name = "comes_before_the_mask",
            .requests = {{.length = 4, .queries = 4}},
            .run = {.softcap = 1},
            .out = per_token({0, 0.5, 1, 1.5})}),
      in_every_loop({.name = "far_above_the_scores", .run = {.softcap = 1e6}}, {16}),
      in_every_loop({.name = "under_a_negative_scale", .run = {.scale = -1, .softcap = 5}}, {16}),
  };
  add_everywhere(cases, {.run = {.softcap = 1.5}});
  return cases;
}

Cases alibi() {
  const PerHead halving{always(std::log(2))};
  Cases cases{
      ramp({.name = "halves_each_weight_back",
            .requests = lengths({3}),
            .scoring = {.alibi_slopes = halving},
            .out = always(2.5 / 1.75),
            .lse = always(std::log(1.75))}),
      ramp({.name = "counts_distance_both_ways",
            .requests = {{.length = 3, .queries = 3}},
            .plan = {.causal = false},
            .scoring = {.alibi_slopes = halving},
            .out = per_token({1 / 1.75, 1, 2.5 / 1.75})}),
      ramp({.name = "comes_after_the_cap",
            .requests = lengths({3}),
            .run = {.softcap = 0.1},
            .scoring = {.alibi_slopes = halving},
            .out = always(2.5 / 1.75)}),
      in_every_loop({.name = "for_each_head_under_a_zero_scale",
                     .run = {.scale = 0},
                     .scoring = {.alibi_slopes = {scattered(-0.01, 0.3), Spread::heads}}},
                    {16}),
  };
  add_everywhere(cases, {.scoring = {.alibi_slopes = {scattered(0.001, 0.05)}}});
  return cases;
}

Cases sink_logits() {
  Cases cases{
      {.name = "are_the_lse_of_a_row_without_keys",
       .requests = lengths({0}),
       .scoring = {.sink_logits = always(1.5)},
       .out = always(0),
       .lse = always(1.5)},
      {.name = "may_be_extreme",
       .requests = lengths({40, 0}),
       .heads = {3, 1},
       .dims = {16},
       .scoring = {.sink_logits =
                       [](int /*token*/, int head) {
                         return std::array{kEmpty, -1e4, 1e4}[head];
                       }}},
  };
  for (const int splits : {1, 2, 8}) {
    for (const bool share : {true, false}) {
      cases.push_back(
          {.name = "count_once_in_" + to_string(splits) + (share ? "_shared" : "_unshared"),
           .requests = behind(4080, copies(3, 16)),
           .heads = {4, 1},
           .dims = {16},
           .plan = {.share = share, .window = {1023, 0}, .num_splits = splits},
           .scoring = {.sink_logits = always(std::log(1024))},
           .precision = kBf16,
           .data = {.q = always(0), .v = always(1)},
           .out = always(0.5),
           .lse = always(std::log(2048)),
           .must_share = share});
    }
  }
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const bool fp8 : {false, true}) {
      cases.push_back(
          {.name = std::string("find_their_head_in_") +
                   (dtype == DType::float32 ? "fp32" : "bf16") + (fp8 ? "_over_fp8" : ""),
           .requests = lengths({1}),
           .heads = {28, 4},
           .scoring = {.sink_logits = [](int /*token*/, int head) { return head / 4.0; },
                       .sink_dtype = dtype},
           .fp8 = fp8,
           .data = {.q = always(0), .v = always(1)},
           .out = [](int /*token*/, int head) { return 1 / (1 + std::exp(head / 4.0)); }});
    }
  }
  add_everywhere(cases, {.scoring = {.sink_logits = scattered(-1, 8)}});
  return cases;
}

Cases trees() {
  Cases cases{
      ramp({.name = "shows_ancestors",
            .requests = {{.length = 6, .queries = 4}},
            .scoring = {.tree_mask = binary_tree},
            .out = per_token({1, 1.5, 1.75, 2.2})}),
      ramp({.name = "leaves_the_causal_mask",
            .requests = {{.length = 3, .queries = 3}},
            .scoring = {.tree_mask = always(1)},
            .out = per_token({0, 0.5, 1})}),
      ramp({.name = "may_hide_every_key",
            .requests = {{.length = 3, .queries = 3}},
            .scoring = {.tree_mask = always(0)},
            .out = always(0),
            .lse = always(kEmpty)}),
      {.name = "of_more_queries_than_a_tile",
       .requests = with_queries({150, 9}, lengths({170, 4})),
       .heads = {1, 1},
       .dims = {32},
       .plan = {.causal = false},
       .scoring = {.tree_mask = binary_tree}},
      {.name = "inside_a_shared_range",
       .requests = with_queries({7, 3}, behind(528, lengths({0, 0, 2, -5}))),
       .heads = {2, 1},
       .dims = {32},
       .scoring = {.tree_mask = binary_tree},
       .must_share = true},
  };
  add_everywhere(cases, {.scoring = {.tree_mask = binary_tree}});
  return cases;
}

Scoring all_scales(double low, Spread spread) {
  return {.q_scale = {scattered(low, 1.5), spread},
          .k_scale = {scattered(1.25, low), spread},
          .v_scale = {scattered(3, low), spread}};
}

Cases scales() {
  Cases cases{
      {.name = "differ_on_shared_pages",
       .requests = behind(2048, copies(2, 0)),
       .heads = {4, 1},
       .dims = {32},
       .page_size = 512,
       .scoring = {.k_scale = {per_token({0.5, 2})}},
       .fp8 = true,
       .must_share = true},
      in_every_loop({.name = "of_zero_and_below", .scoring = all_scales(-1, Spread::both)}),
      {.name = "of_zero_for_each_head",
       .requests = lengths({40, 9}),
       .dims = {16},
       .scoring = {.k_scale = {per_token({0, 1})}, .v_scale = {per_token({1, 0})}}},
  };
  for (const auto& [name, number] :
       {std::pair{"positive", 0.7}, {"zero", 0.0}, {"negative", -1.5}}) {
    const auto add = [&, name = name](const char* which, const RunOptions& run) {
      cases.push_back({.name = std::string(name) + which,
                       .requests = with_queries({1, 9}, lengths({40, 70})),
                       .dims = {16},
                       .run = run});
    };
    add("_for_k", {.q_scale = 1.25, .k_scale = number});
    add("_for_v", {.v_scale = number});
  }
  for (const auto& [name, spread] : {std::pair{"all_different", Spread::both},
                                     {"for_each_head", Spread::heads},
                                     {"for_each_request", Spread::requests},
                                     {"scalar", Spread::scalar},
                                     {"expanded", Spread::expanded}}) {
    cases.push_back({.name = name,
                     .requests = lengths({40, 9, 70}),
                     .scoring = all_scales(0.3, spread),
                     .fp8 = true});
  }
  add_everywhere(cases, {.scoring = all_scales(0.3, Spread::both)});
  return cases;
}

Cases fp8() {
  Cases cases{
      {.name = "nan_in_the_tail",
       .requests = lengths({13}),
       .fp8 = true,
       .data = {.q = always(0), .v = position},
       .out = always(6)},
      {.name = "long_sums",
       .requests = lengths({131072}),
       .heads = {1, 1},
       .dims = {80, 16},
       .page_size = 256,
       .plan = {.num_splits = 1},
       .precision = kFp8,
       .data = {.q = always(0),
                .k = always(1),
                .v = [](int token, int /*head*/) { return 1 + (token * 5 + token / 8) % 8 / 8.0; }},
       .out = always(1.4375),
       .lse = always(std::log(131072)),
       .out_tolerance = 0.01},
      {.name = "faint_keys_behind_a_high_score",
       .requests = lengths({128 + 4096}),
       .heads = {1, 1},
       .dims = {128, 16},
       .plan = {.num_splits = 1},
       .run = {.scale = 14.0 / 128},
       .precision = kFp8,
       .data = {.q = always(1),
                .k = [](int token, int /*head*/) { return token == 0 ? 1 : 0; },
                .v = [](int token, int /*head*/) { return token < 128 ? 0 : 256; }},
       .out = always(256 * 4096 / (std::exp(14) + 127 + 4096)),
       .lse = always(std::log(std::exp(14) + 127 + 4096))},
      {.name = "prefill",
       .requests = {{.length = 290, .queries = 140}},
       .heads = {2, 1},
       .fp8 = true},
      {.name = "dims_for_the_cpu_alone",
       .requests = on_a_trunk(),
       .dims = {40, 24},
       .fp8 = true,
       .layout = Layout::odd_strides},
      in_every_loop({.name = "deepseek", .fp8 = true}, {576, 512, Cache::latent}),
      in_every_loop({.name = "latent_apart", .run = {.k_scale = 0.5, .v_scale = 0.5}, .fp8 = true},
                    kLatentApart),
      in_every_loop({.name = "with_all_scoring",
                     .run = {.softcap = 4},
                     .scoring = {.alibi_slopes = {scattered(0, 0.02)},
                                 .k_scale = {scattered(0.5, 2)},
                                 .sink_logits = scattered(0, 5),
                                 .tree_mask = binary_tree},
                     .precision = kFp8},
                    {96}),
  };
  for (const int slope : {1, -1}) {
    // Evenly spread over 7 units, scores have a deviation of 2.
    cases.push_back({.name = slope > 0 ? "weights_sorted_up" : "weights_sorted_down",
                     .requests = lengths({8192}),
                     .heads = {2, 1},
                     .dims = {80},
                     .run = {.scale = slope / 80.0},
                     .precision = kFp8,
                     .data = {.q = always(1), .k = [](int token, int /*head*/) {
                                return 7 * (token / 8192.0 - 0.5);
                              }}});
  }
  for (const Dims dims : {Dims{16}, {64}, {80, 48}, {128}, {48, 112}, {192, 128}, {256}}) {
    cases.push_back(
        in_every_loop({.name = "dims_" + to_string(dims.qk) + "_" + to_string(dims.v),
                       .fp8 = true,
                       .layout = dims.qk == dims.v ? Layout::token_major : Layout::gapped},
                      dims));
    if (dims.qk > 128) cases.back().heads = {4, 1};
  }
  for (const int page_size : {1, 3, 256}) {
    cases.push_back({.name = "pages_of_" + to_string(page_size),
                     .requests = on_a_trunk(),
                     .heads = {4, 1},
                     .dims = {96},
                     .page_size = page_size,
                     .plan = {.window = {141, 0}},
                     .fp8 = true,
                     .layout = Layout::head_major});
  }
  return cases;
}

Cases appending() {
  Cases cases{
      {.name = "across_a_page_edge",
       .requests = {table({7, 2}, 19, 5)},
       .append = Appending{},
       .layout = Layout::interleaved},
      {.name = "into_the_last_slot", .requests = {table({2, 1}, 32)}, .append = Appending{}},
      {.name = "into_the_last_dense_slot",
       .requests = lengths({32}),
       .append = Appending{},
       .keys = Keys::dense,
       .without_lengths = true},
      {.name = "skips_unused_tokens_and_padding",
       .requests = with_left_pad(
           {3, 0}, with_unused_queries({2, 0}, with_queries({3, 1, 0}, copies(3, 20)))),
       .dims = {32},
       .plan = {.capacity = Capacity{4, 12}},
       .append = Appending{.rotary_dim = 32},
       .padded_to = {4, 12}},
      {.name = "among_the_sink_tokens",
       .requests = with_queries({9, 1}, lengths({9, 2})),
       .dims = {32},
       .plan = {.window = {2, 0}, .sink_tokens = 4},
       .append = Appending{.rotary_dim = 32, .q_in_place = true}},
      {.name = "divides_by_the_scales",
       .requests = with_queries({3, 1}, lengths({20, 33})),
       .dims = {32},
       .scoring = all_scales(0.3, Spread::both),
       .append = Appending{},
       .fp8 = true},
      {.name = "does_not_divide_what_is_quantised",
       .requests = with_queries({3, 1}, lengths({20, 33})),
       .dims = {32},
       .scoring = all_scales(0.3, Spread::both),
       .append = Appending{.dtype = kE4m3},
       .fp8 = true},
  };
  add_everywhere(cases, {.append = Appending{}});
  return cases;
}

Cases rotary() {
  Cases cases;
  const auto add = [&](const std::string& name, const Appending& append) -> Case& {
    cases.push_back({.name = name + (append.interleaved ? "_interleaved" : "_in_halves"),
                     .requests = with_queries({3}, lengths({33, 5})),
                     .append = append});
    return cases.back();
  };
  for (const bool interleaved : {false, true}) {
    add("half_of_the_columns", {64, interleaved});
    add("in_place", {128, interleaved, {}, DType::bfloat16, true}).plan.causal = false;
    add("three_pairs", {6, interleaved, {}, DType::float16}).layout = Layout::odd_strides;
    Case& placed = add("given_positions", {64, interleaved, scattered(30, 90)});
    placed.sequences = true;
    placed.layout = Layout::head_major;
    add("fp8", {64, interleaved}).fp8 = true;
    for (const Dims dims : {kLatent, kLatentApart}) {
      Case& latent = add(dims.rope_apart() > 0 ? "latent_apart" : "latent",
                         {interleaved ? 64 : 32, interleaved});
      latent.heads = {3, 1};
      latent.dims = dims;
      latent.fp8 = interleaved;
    }
  }
  return cases;
}

Cases dropout() {
  const RunOptions run{.dropout = {0.3, Dropout::Key{0xFEDC'BA98'7654'3210, 0x3'0000'0001}}};
  return {
      in_every_loop({.name = "in_every_loop", .run = run, .must_find = true}),
      in_every_loop({.name = "in_splits", .plan = {.num_splits = 3}, .run = run}, {16}),
      in_every_loop({.name = "with_unpacked_heads_and_sinks",
                     .plan = {.window = {50, 0}, .sink_tokens = 5, .pack_gqa = false},
                     .run = run,
                     .scoring = {.sink_logits = scattered(0, 3)},
                     .precision = kFp16},
                    {16}),
      {.name = "of_decode_on_a_shared_prefix",
       .requests = behind(512, copies(5, 9)),
       .heads = {2, 1},
       .run = run,
       .must_share = true},
      {.name = "counts_positions_from_the_left_pad",
       .requests = with_left_pad({3, 13}, with_queries({1, 90}, lengths({70, 80}))),
       .heads = {2, 1},
       .plan = {.causal = false},
       .run = run,
       .keys = Keys::dense},
      {.name = "at_the_largest_dim",
       .requests = with_queries({1, 70}, lengths({70, 100})),
       .heads = {2, 1},
       .dims = {256},
       .run = run,
       .precision = kBf16},
  };
}

}  // namespace

Groups feature_cases() {
  Groups groups{{"dense", dense()},
                {"packed", packed()},
                {"sequences", sequences()},
                {"seqused", seqused()},
                {"leftpad", left_pad()},
                {"index", batch_index()},
                {"sinktokens", sink_tokens()},
                {"chunk", chunks()},
                {"packgqa", pack_gqa()},
                {"softcap", softcap()},
                {"alibi", alibi()},
                {"sinklogits", sink_logits()},
                {"tree", trees()},
                {"scales", scales()},
                {"fp8", fp8()},
                {"append", appending()},
                {"rotary", rotary()},
                {"dropout", dropout()}};
  for (auto& [name, cases] : groups) {
    for (Case& spec : cases) spec.brief = true;
  }
  return groups;
}

}  // namespace trunkline::test
