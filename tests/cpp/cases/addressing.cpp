// The ways to say where the queries, keys and heads of a request lie.
#include <cmath>
#include <string>
#include <utility>

#include "cases/features.h"

namespace trunkline::test {
namespace {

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

}  // namespace

Groups addressing_features() {
  return {{"dense", dense()},     {"packed", packed()},    {"sequences", sequences()},
          {"seqused", seqused()}, {"leftpad", left_pad()}, {"index", batch_index()},
          {"packgqa", pack_gqa()}};
}

}  // namespace trunkline::test
