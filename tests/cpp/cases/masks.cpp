// The masks beyond a causal one and a window.
#include <cmath>

#include "cases/features.h"

namespace trunkline::test {
namespace {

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

}  // namespace

Groups mask_features() {
  return {{"sinktokens", sink_tokens()}, {"chunk", chunks()}, {"tree", trees()}};
}

}  // namespace trunkline::test
