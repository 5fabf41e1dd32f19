// The inputs on which every back end's gradients must match the reference.
//
// The CPU takes 96 keys and up to 256 packed rows at a time, and a GPU from 16 to 128 of each.
#include <string>

#include "cases/cases.h"

namespace trunkline::test {
namespace {

using std::to_string;

/// As many queries as keys.
Requests whole(const std::vector<int>& tokens) { return with_queries(tokens, lengths(tokens)); }

/// [batch, seq, heads, dim] for all, with no array in the batch.
Case dense(Case spec) {
  spec.keys = Keys::dense;
  spec.without_lengths = true;
  spec.sequences = true;
  return spec;
}

/// Each has its own GPU kernels.
constexpr std::array kWidths{Dims{24}, Dims{128, 72}, Dims{136, 8}};

/// Without requests, the case gets one with fewer queries than keys and one with more.
void add_at(Dims width, Cases& cases, Case spec) {
  if (spec.requests.empty()) spec.requests = with_queries({70, 20}, lengths({135, 13}));
  spec.name += "_" + to_string(width.qk);
  spec.dims = width;
  spec.heads = {2, 1};
  cases.push_back(spec);
}

void add_at_each_width(Cases& cases, const Case& spec) {
  for (const Dims width : kWidths) add_at(width, cases, spec);
}

void add_at_next_width(Cases& cases, const Case& spec) {
  add_at(kWidths.at(cases.size() % kWidths.size()), cases, spec);
}

Cases batches() {
  const Requests ragged = with_queries({20, 0, 5, 3, 0, 70}, lengths({50, 9, 0, 1, 0, 66}));
  Cases cases{
      dense({.name = "dense", .requests = whole({50, 50}), .dims = {64}}),
      dense({.name = "dense_of_none"}),
      dense({.name = "dense_of_no_keys", .requests = with_queries({3}, copies(2, 0))}),
      dense({.name = "dense_of_no_queries", .requests = with_queries({0}, copies(2, 9))}),
      {.name = "packed_of_none", .scoring = {.sink_logits = always(1)}},
      {.name = "of_none_with_spare_keys", .padded_to = {.pages = 1}},
      {.name = "one_query_each", .requests = lengths({5, 0, 130}), .dims = {32}},
      {.name = "rows_of_no_sequence",
       .requests = with_queries({0, 5}, lengths({7, 5})),
       .without_lengths = true,
       .padded_to = {.pages = 1}},
      {.name = "dense_keys_with_lengths", .requests = ragged, .dims = {16}, .keys = Keys::dense},
      {.name = "packed_keys_for_dense_queries",
       .requests = ragged,
       .dims = {16},
       .sequences = true},
      {.name = "padded_to_a_capacity",
       .requests = ragged,
       .dims = {72},
       .plan = {.capacity = Capacity{8, 110}},
       .scoring = {.sink_logits = always(1)},
       .padded_to = {.requests = 8, .query_tokens = 110}},
      {.name = "int64_on_the_host",
       .requests = with_left_pad({3}, ragged),
       .dims = {16},
       .index_dtype = DType::int64,
       .tables_on_host = true},
      {.name = "of_more_than_a_block_has_threads",
       .requests = with_queries({1, 0, 2}, copies(1100, 2)),
       .dims = {8},
       .large = true},
      {.name = "ignores_the_other_options_of_a_plan",
       .requests = whole({9}),
       .dims = {16},
       .plan = {.share = false, .num_splits = 3, .sm_margin = 1, .pack_gqa = false}},
  };
  for (Case& spec : cases) spec.heads = spec.requests.size() > 3 ? Heads{1, 1} : Heads{4, 2};
  add_at_each_width(cases, {.name = "ragged", .requests = ragged, .without_lengths = true});
  const Requests padded = with_left_pad({7, 0, 0, 1, 0, 65}, with_unused_queries({2, 70}, ragged));
  add_at_next_width(cases, {.name = "padded", .requests = padded});
  add_at_each_width(
      cases, {.name = "padded_dense", .requests = padded, .keys = Keys::dense, .sequences = true});
  return cases;
}

Cases masks() {
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  Cases cases;
  add_at_each_width(cases, {.name = "causal"});
  add_at_each_width(cases, {.name = "two_sided_with_sink_tokens",
                            .plan = {.causal = false, .window = {20, 5}, .sink_tokens = 3}});
  add_at_next_width(cases, {.name = "none", .plan = {.causal = false}});
  add_at_next_width(cases, {.name = "window", .plan = {.window = {9, 0}}});
  add_at_next_width(cases, {.name = "chunk", .plan = {.attention_chunk = 50}});

  const std::pair<const char*, PlanOptions> others[] = {
      {"only_itself", {.window = {0, 0}}},
      {"only_a_right_edge", {.causal = false, .window = {-1, 70}}},
      {"only_a_left_edge", {.causal = false, .window = {3, -1}}},
      {"chunks_of_one", {.attention_chunk = 1}},
      {"chunk_not_causal", {.causal = false, .attention_chunk = 64}},
      {"chunk_with_window_and_sinks",
       {.causal = false, .window = {30, 4}, .sink_tokens = 20, .attention_chunk = 97}},
      {"sink_tokens_over_a_tile", {.window = {5, 0}, .sink_tokens = 130}},
      {"wider_than_an_int",
       {.causal = false, .window = {kHuge, kHuge}, .sink_tokens = kHuge, .attention_chunk = kHuge}},
  };
  for (const auto& [name, plan] : others) {
    cases.push_back({.name = name,
                     .requests = with_queries({100, 90}, lengths({300, 10})),
                     .heads = {1, 1},
                     .dims = {16},
                     .plan = plan});
  }
  add_at_each_width(cases, {.name = "hides_whole_tiles",
                            .requests = with_queries({140}, lengths({430})),
                            .plan = {.window = {9, 0}, .sink_tokens = 2}});
  add_at(kWidths[1], cases,
         {.name = "leaves_whole_tiles_of_queries_empty",
          .requests = with_queries({290}, lengths({20}))});
  return cases;
}

Cases scores() {
  const Dropout dropout{0.3, Dropout::Key{0x1234'5678'9ABC'DEF0, 0x1'0000'0007}};
  Cases cases;
  add_at_next_width(cases, {.name = "softcap", .run = {.softcap = 1.5}});
  add_at_next_width(
      cases, {.name = "alibi", .plan = {.causal = false}, .scoring = {{scattered(0.002, 0.3)}}});
  add_at_next_width(cases, {.name = "sink_logits", .scoring = {.sink_logits = scattered(-1, 6)}});
  add_at_next_width(cases, {.name = "dropout", .run = {.dropout = dropout}});
  add_at_each_width(cases, {.name = "all_at_once",
                            .plan = {.causal = false, .window = {40, 9}, .sink_tokens = 5},
                            .run = {.scale = -0.2, .softcap = 3, .dropout = dropout},
                            .scoring = {.alibi_slopes = {scattered(0.01, 0.1), Spread::heads},
                                        .sink_logits = scattered(0, 3),
                                        .sink_dtype = DType::bfloat16}});

  const Case others[] = {
      {.name = "negative_scale", .run = {.scale = -0.3}},
      {.name = "zero_scale", .run = {.scale = 0}},
      {.name = "zero_scale_under_a_cap", .run = {.scale = 0, .softcap = 5}},
      {.name = "sharp", .run = {.scale = 4}},
      {.name = "far_beyond_the_cap", .run = {.scale = 100, .softcap = 2}},
      {.name = "far_below_the_cap", .run = {.softcap = 1e4}},
      {.name = "beyond_fp16", .data = {.q = always(64), .k = always(-128)}},
      {.name = "sink_logits_at_the_extremes",
       .scoring = {.sink_logits =
                       [](int, int head) {
                         return std::array{kEmpty, -90., 90.}[head];
                       },
                   .sink_dtype = DType::float16}},
      {.name = "dropout_of_nearly_all", .run = {.dropout = {0.97}}},
  };
  for (Case spec : others) {
    spec.requests = with_queries({30, 9}, lengths({100, 4}));
    spec.heads = {3, 1};
    spec.dims = {16};
    cases.push_back(spec);
  }
  return cases;
}

Cases heads() {
  Cases cases;
  for (const Heads each : {Heads{1, 1}, {5, 5}, {6, 2}, {7, 1}, {28, 4}, {71, 1}, {300, 1}}) {
    cases.push_back({.name = to_string(each.q) + "_on_" + to_string(each.kv),
                     .requests = with_queries({each.q > 30 ? 5 : 37, 1}, lengths({40, 3})),
                     .heads = each,
                     .dims = {8},
                     .large = each.q > 10});
  }
  return cases;
}

Cases dims() {
  Cases cases;
  const auto add = [&](int qk, int v) {
    cases.push_back({.name = to_string(qk) + "_" + to_string(v),
                     .requests = with_queries({35}, lengths({67})),
                     .heads = {2, 1},
                     .dims = {qk, v}});
  };
  for (const int dim : {8, 16, 32, 40, 56, 64, 72, 96, 120, 128, 136, 192, 200, 248, 256}) {
    add(dim, dim);
  }
  for (const auto [qk, v] : {std::array{192, 128}, {8, 256}, {256, 8}, {64, 128}, {128, 64}}) {
    add(qk, v);
  }
  return cases;
}

Cases layouts() {
  Cases cases;
  for (const auto& [name, layout] : {std::pair{"head_major", Layout::head_major},
                                     {"packed_qkv", Layout::interleaved},
                                     {"fused", Layout::fused},
                                     {"gapped", Layout::gapped},
                                     {"reversed", Layout::reversed},
                                     {"shifted", Layout::shifted},
                                     {"odd_strides", Layout::odd_strides}}) {
    const Case packed{.name = name + std::string("_packed"),
                      .requests = whole({40, 3}),
                      .heads = {2, 2},
                      .dims = {24, 40},
                      .scoring = {.sink_logits = scattered(0, 2)},
                      .without_lengths = true,
                      .layout = layout};
    cases.push_back(packed);
    cases.push_back(dense({.name = name + std::string("_dense"),
                           .requests = whole({19, 19}),
                           .heads = {2, 1},
                           .dims = {72},
                           .layout = layout}));
  }
  add_at(kWidths[1], cases, {.name = "only_v_misaligned", .v_layout = Layout::shifted});
  return cases;
}

Cases edges() {
  Cases cases;
  for (const int tile : {16, 32, 64, 96, 128, 256}) {
    const Requests requests = whole({tile - 1, tile, tile + 1});
    for (const bool causal : {true, false}) {
      cases.push_back({.name = to_string(tile) + (causal ? "_causal" : "_full"),
                       .requests = requests,
                       .heads = {1, 1},
                       .dims = {8},
                       .plan = {.causal = causal},
                       .without_lengths = true,
                       .large = tile == 96 || tile == 256});
    }
  }
  add_at(kWidths[1], cases,
         {.name = "crossed", .requests = with_queries({65, 63, 1}, lengths({127, 129, 128}))});
  // Each tile of keys meets more tiles of queries than a GPU's ring has stages, and the reverse.
  add_at_each_width(cases, {.name = "many_queries",
                            .requests = with_queries({330}, lengths({40})),
                            .plan = {.causal = false}});
  add_at_each_width(cases, {.name = "many_keys", .requests = with_queries({20}, lengths({330}))});
  cases.push_back(
      dense({.name = "many_of_both", .requests = whole({200}), .heads = {2, 1}, .dims = {128}}));
  // On a CPU, short sequences go in runs of tasks, and the others in chains.
  Requests mixed = with_queries({128, 129, 3, 3}, lengths({128, 129, 256, 257}));
  for (int i = 0; i < 90; ++i) mixed = std::move(mixed) + with_queries({i % 7}, lengths({i % 11}));
  cases.push_back({.name = "short_among_long",
                   .requests = shuffled(mixed),
                   .heads = {6, 3},
                   .dims = {24},
                   .large = true});
  cases.push_back({.name = "long",
                   .requests = whole({1100, 300}),
                   .heads = {2, 1},
                   .dims = {16},
                   .precision = kBf16,
                   .large = true});
  return cases;
}

}  // namespace

Cases backward_cases() {
  Cases all = named_by_group({{"batch", batches()},
                              {"mask", masks()},
                              {"score", scores()},
                              {"heads", heads()},
                              {"dims", dims()},
                              {"layout", layouts()},
                              {"edge", edges()}});
  for (Case& spec : all) {
    if (spec.keys == Keys::paged) spec.keys = Keys::packed;
  }
  return all;
}

}  // namespace trunkline::test
