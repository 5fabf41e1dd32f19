// FP8, and the scales that come with it.
#include <cmath>
#include <string>
#include <utility>

#include "cases/features.h"

namespace trunkline::test {
namespace {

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
        in_every_loop({.name = "dims_" + std::to_string(dims.qk) + "_" + std::to_string(dims.v),
                       .fp8 = true,
                       .layout = dims.qk == dims.v ? Layout::token_major : Layout::gapped},
                      dims));
    if (dims.qk > 128) cases.back().heads = {4, 1};
  }
  for (const int page_size : {1, 3, 256}) {
    cases.push_back({.name = "pages_of_" + std::to_string(page_size),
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

}  // namespace

Groups fp8_features() { return {{"scales", scales()}, {"fp8", fp8()}}; }

}  // namespace trunkline::test
