// Calls that append their keys, and may turn them first.
#include <string>

#include "cases/features.h"

namespace trunkline::test {
namespace {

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
  cases.push_back({.name = "of_a_latent_without_keys",
                   .requests = lengths({0, 0}),
                   .heads = {3, 1},
                   .dims = kLatent,
                   .append = Appending{32, false, scattered(30, 90), DType::float32, true},
                   .keys = Keys::packed});
  return cases;
}

}  // namespace

Groups appending_features() { return {{"append", appending()}, {"rotary", rotary()}}; }

}  // namespace trunkline::test
