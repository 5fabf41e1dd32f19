// What changes the scores or the weights.
#include <cmath>
#include <string>

#include "cases/features.h"

namespace trunkline::test {
namespace {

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
          {.name = "count_once_in_" + std::to_string(splits) + (share ? "_shared" : "_unshared"),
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

Groups scoring_features() {
  return {{"softcap", softcap()},
          {"alibi", alibi()},
          {"sinklogits", sink_logits()},
          {"dropout", dropout()}};
}

}  // namespace trunkline::test
