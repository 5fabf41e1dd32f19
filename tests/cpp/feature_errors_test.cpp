// Bad input to the optional features. Here a mistake's `what` is a part of its message.
#include <cmath>
#include <span>

#include "call.h"
#include "cases/cases.h"

namespace trunkline::test {
namespace {

ON_EVERY_KERNEL(FeatureErrors);

/// Has every array that goes with a table.
Case with_everything() {
  const PerHead each{scattered(0.5, 2)};
  return {.requests = with_queries({2, 3, 1}, lengths({32, 20, 9})),
          .heads = {4, 2},
          .dims = {32},
          .scoring = {each, each, each, each, always(0), DType::float32, binary_tree},
          .append = Appending{.rotary_dim = 16, .positions = position},
          .batch_index = true,
          .seqused_q = true,
          .left_pad = true};
}

Case dense() {
  return {.requests = with_queries({2}, copies(3, 32)),
          .heads = {4, 2},
          .dims = {32},
          .scoring = {.tree_mask = binary_tree},
          .append = Appending{},
          .keys = Keys::dense,
          .sequences = true,
          .padded_to = {.table_width = 2}};
}

Case packed() { return {.requests = lengths({9, 5}), .dims = {32}, .keys = Keys::packed}; }

Case latent(Cache cache) {
  return {.requests = lengths({9, 5}),
          .heads = {2, 1},
          .dims = {288, 256, cache},
          .append = Appending{.rotary_dim = 32}};
}

template <class T>
T& given(std::optional<T>& option) {
  return option ? *option : option.emplace(T{});
}

View& array(Scale& scale) { return std::get<View>(scale); }
Inputs::Appended& fresh(Call& call) { return given(call.inputs.appended); }
Rotary& rotary(Call& call) { return given(fresh(call).rotary); }
void* writable(const View& view) { return const_cast<void*>(view.data); }

// clang-format off
constexpr Mistake kBadValues[] = {
    {"[1] is 4, but that request has 3", "seqused_q", [](Call& c) { c.set(c.scenario.seqused_q, {1}, 4); }},
    {"[0] is -1", "seqused_q", [](Call& c) { c.set(c.scenario.seqused_q, {0}, -1); }},
    {"need [3]", "seqused_q", [](Call& c) { given(c.batch.seqused_q).shape[0] = 2; }},
    {"[2] is 10, but that request has 9", "left_pad", [](Call& c) { c.set(c.scenario.left_pad, {2}, 10); }},
    {"need [3]", "left_pad", [](Call& c) { given(c.batch.left_pad).shape[0] = 2; }},
    {"is on cuda", "left_pad", [](Call& c) { given(c.batch.left_pad).device = c.elsewhere; }},
    {"[0] is 4, but block_table has 4 rows", "batch_index",
     [](Call& c) { c.set(c.scenario.batch_index, {0}, 4); }},
    {"together with page_indptr", "batch_index", [](Call& c) { c.use_csr({0, 1, 2, 3}); }},
    {"has 4 rows, but seq_lens has 3", "block_table", [](Call& c) { c.batch.batch_index.reset(); }},
    {"without seq_lens", "block_table", [](Call& c) { c.batch.seq_lens = {}; }},
    {"[0] is 33", "seq_lens", [](Call& c) { c.set(c.scenario.seq_lens, {0}, 33); }},
    {"is -1", "sink_tokens", [](Call& c) { c.plan.sink_tokens = -1; }},
    {"is -2", "attention_chunk", [](Call& c) { c.plan.attention_chunk = -2; }},
    {"is -1", "softcap", [](Call& c) { c.run.softcap = -1; }},
    {"is inf", "softcap", [](Call& c) { c.run.softcap = INFINITY; }},
    {"nan", "softcap", [](Call& c) { c.run.softcap = NAN; }},
    {"is inf", "q_scale", [](Call& c) { c.run.q_scale = INFINITY; }},
    {"product", "k_scale", [](Call& c) { c.run.q_scale = c.run.k_scale = 1e30; }},
    {"divided by it", "v_scale", [](Call& c) { c.run.v_scale = 0.0; }},
    {"[2, 2], which does not broadcast to [3, 2]", "k_scale",
     [](Call& c) { array(c.run.k_scale).shape[0] = 2; }},
    {"at most 2", "q_scale", [](Call& c) { array(c.run.q_scale).rank = 3; }},
    {"is on cuda", "v_scale", [](Call& c) { array(c.run.v_scale).device = c.elsewhere; }},
    {"overlaps", "v_scale", [](Call& c) { array(c.run.v_scale).data = given(c.outputs.lse).data; }},
    {"broadcast to [3, 4]", "alibi_slopes", [](Call& c) { given(c.run.alibi_slopes).shape[1] = 2; }},
    {"need [4]", "sink_logits", [](Call& c) { given(c.run.sink_logits).shape[0] = 2; }},
    {"is on cuda", "sink_logits", [](Call& c) { given(c.run.sink_logits).device = c.elsewhere; }},
    {"need [6, 3]", "tree_mask", [](Call& c) { given(c.run.tree_mask).shape[0] = 5; }},
    {"has 0 columns", "tree_mask", [](Call& c) { given(c.run.tree_mask).shape[1] = 0; }},
    {"contiguous", "tree_mask", [](Call& c) { given(c.run.tree_mask).strides[1] = 0; }},
    {"need [6, 2, 32]", "k", [](Call& c) { fresh(c).k.shape[0] = 5; }},
    {"need [6, 2, 32]", "v", [](Call& c) { fresh(c).v.shape[2] = 16; }},
    {"overlaps", "k", [](Call& c) { fresh(c).k.data = c.inputs.k_cache.data; }},
    {"overlaps", "v_cache", [](Call& c) { c.inputs.q.data = c.inputs.v_cache.data; }},
    {"its elements overlap", "v_cache", [](Call& c) { c.inputs.v_cache.strides[0] = 0; }},
    {"without k_rope_cache", "k_rope", [](Call& c) { fresh(c).k_rope = fresh(c).k; }},
    {"Give it 1 to 16", "rotary_cos", [](Call& c) { rotary(c).cos.shape[1] = rotary(c).sin.shape[1] = 17; }},
    {"Give it 1 to 16", "rotary_cos", [](Call& c) { rotary(c).cos.shape[1] = rotary(c).sin.shape[1] = 0; }},
    {"need [6, 8]", "rotary_sin", [](Call& c) { rotary(c).sin.shape[0] = 5; }},
    {"is on cuda", "rotary_cos", [](Call& c) { rotary(c).cos.device = c.elsewhere; }},
    {"need [6]", "positions", [](Call& c) { given(rotary(c).positions).shape[0] = 5; }},
    {"is on cuda", "positions", [](Call& c) { given(rotary(c).positions).device = c.elsewhere; }},
    {"without rotated_q", "rotary", [](Call& c) { fresh(c).rotated_q.reset(); }},
    {"need [6, 4, 32]", "rotated_q", [](Call& c) { given(fresh(c).rotated_q).shape[1] = 2; }},
    {"overlaps", "rotated_q", [](Call& c) { given(fresh(c).rotated_q).data = writable(fresh(c).k); }},
    {"overlaps", "rotated_q", [](Call& c) { given(fresh(c).rotated_q).data = writable(c.inputs.k_cache); }},
    {"overlaps", "rotated_q", [](Call& c) { given(fresh(c).rotated_q).data = c.use_workspace(); }},
    {"too narrow", "rotary_cos", [](Call& c) {
       c.inputs.v_cache = c.inputs.k_cache;
       fresh(c).v = fresh(c).k;
     }},
};

constexpr Mistake kBadTypes[] = {
    {"int32 or int64", "seqused_q", [](Call& c) { given(c.batch.seqused_q).dtype = DType::float32; }},
    {"int32 or int64", "left_pad", [](Call& c) { given(c.batch.left_pad).dtype = DType::boolean; }},
    {"int32 or int64", "batch_index", [](Call& c) { given(c.batch.batch_index).dtype = kE4m3; }},
    {"to float32", "k_scale", [](Call& c) { array(c.run.k_scale).dtype = DType::bfloat16; }},
    {"to float32", "alibi_slopes", [](Call& c) { given(c.run.alibi_slopes).dtype = DType::float16; }},
    {"float16 or float32", "sink_logits", [](Call& c) { given(c.run.sink_logits).dtype = DType::int32; }},
    {"float16 or float32", "sink_logits", [](Call& c) { given(c.run.sink_logits).dtype = kE4m3; }},
    {"to bool", "tree_mask", [](Call& c) { given(c.run.tree_mask).dtype = kE4m3; }},
    {"one dtype", "v", [](Call& c) { fresh(c).v.dtype = DType::float16; }},
    {"one dtype", "rotary_sin", [](Call& c) { rotary(c).sin.dtype = DType::float16; }},
    {"float16 or float32", "rotary_cos", [](Call& c) { rotary(c).cos.dtype = DType::int32; }},
    {"int32 or int64", "positions", [](Call& c) { given(rotary(c).positions).dtype = DType::float32; }},
    {"one dtype", "rotated_q", [](Call& c) { given(fresh(c).rotated_q).dtype = DType::float16; }},
    {"float8", "q", [](Call& c) { c.inputs.q.dtype = kE4m3; }},
    {"float8", "out", [](Call& c) { c.outputs.out.dtype = kE4m3; }},
};

// A GPU cannot tell these without a wait.
constexpr Mistake kBadOnTheCpu[] = {
    {"has 2 columns, but a request has 3", "tree_mask", [](Call& c) { given(c.run.tree_mask).shape[1] = 2; }},
    {"has 5 rows, but token 5 is at position 5", "rotary_cos",
     [](Call& c) { rotary(c).cos.shape[0] = rotary(c).sin.shape[0] = 5; }},
    {"is at position 30", "rotary_cos", [](Call& c) { rotary(c).positions.reset(); }},
    {"at position -1", "positions", [](Call& c) { c.scenario.rotary.positions.set({2}, -1); }},
};

constexpr Mistake kBadDense[] = {
    {"room for only 32", "seq_lens", [](Call& c) { c.set(c.scenario.seq_lens, {1}, 33); }},
    {"has 3 rows, but seq_lens has 2", "k_cache", [](Call& c) { c.batch.seq_lens.shape[0] = 2; }},
    {"[0] is 32, but k_cache has 3 rows", "batch_index", [](Call& c) { c.batch.batch_index = c.batch.seq_lens; }},
    {"without block_table", "page_indptr", [](Call& c) { c.batch.page_indptr = c.batch.seq_lens; }},
    {"together with a q of", "cu_seqlens_q", [](Call& c) { c.batch.cu_seqlens_q = c.batch.seq_lens; }},
    {"has 2 sequences", "q", [](Call& c) { c.inputs.q.shape[0] = 2; }},
    {"same batch and seq", "out", [](Call& c) { std::swap(c.outputs.out.shape[0], c.outputs.out.shape[1]); }},
    {"[batch, seq] for tokens", "lse", [](Call& c) { given(c.outputs.lse).rank = 2; }},
    {"same batch and seq", "k", [](Call& c) { fresh(c).k.shape[1] = 1; }},
    {"has 1 columns, but a request has 2", "tree_mask", [](Call& c) { given(c.run.tree_mask).shape[2] = 1; }},
    {"since cu_seqlens_k is given", "k_cache", [](Call& c) { c.batch.cu_seqlens_k = c.batch.seq_lens; }},
};

constexpr Mistake kBadPacked[] = {
    {"[2] is 16", "cu_seqlens_k", [](Call& c) { c.set(c.scenario.cu_seqlens_k, {2}, 16); }},
    {"[2] is 8", "cu_seqlens_k", [](Call& c) { c.set(c.scenario.cu_seqlens_k, {2}, 8); }},
    {"need [3]", "cu_seqlens_k", [](Call& c) { given(c.batch.cu_seqlens_k).shape[0] = 2; }},
    {"by cu_seqlens_k", "seq_lens", [](Call& c) { c.set(c.scenario.seq_lens, {0}, 10); }},
    {"together with block_table", "cu_seqlens_k", [](Call& c) { c.batch.block_table = c.batch.seq_lens; }},
    {"together with cu_seqlens_k", "batch_index", [](Call& c) { c.batch.batch_index = c.batch.seq_lens; }},
    {"needs 4", "k_cache", [](Call& c) { c.batch.cu_seqlens_k.reset(); }},
    {"over the limit", "k_cache", [](Call& c) { c.inputs.k_cache.shape[0] = (1 << 30) + 1; }},
};

constexpr Mistake kBadLatent[] = {
    {"(1) is not the same as k_scale (0.5)", "v_scale", [](Call& c) { c.run.k_scale = 0.5; }},
    {"not the same view of k", "v", [](Call& c) { fresh(c).v.data = c.inputs.q.data; }},
    {"Give it 1 to 16", "rotary_cos", [](Call& c) { rotary(c).cos.shape[1] = rotary(c).sin.shape[1] = 17; }},
};

constexpr Mistake kBadLatentApart[] = {
    {"(2) is not the same as k_scale (1)", "v_scale", [](Call& c) { c.run.v_scale = 2.0; }},
    {"without k_rope", "k", [](Call& c) { fresh(c).k_rope.reset(); }},
    {"need [2, 1, 32]", "k_rope", [](Call& c) { given(fresh(c).k_rope).shape[2] = 16; }},
    {"overlaps", "rotated_q", [](Call& c) { given(fresh(c).rotated_q).data = writable(c.inputs.q); }},
};
// clang-format on

void expect_messages(std::span<const Mistake> mistakes, const Case& valid, Device device) {
  for (const Mistake& mistake : mistakes) {
    const std::string message = complaint(expect_rejected(mistake, Call(device, valid)));
    EXPECT_NE(message.find(mistake.what), std::string::npos)
        << message << "\nlacks: " << mistake.what;
  }
  const Call call(device, valid);
  call();
  EXPECT_TRUE(matches_reference(call.scenario, call.scenario.collect(call.result)));
}

TEST_P(FeatureErrors, BadValuesAreNamedAndNothingIsAppended) {
  expect_messages(kBadValues, with_everything(), device());
  if (device().is_cpu()) expect_messages(kBadOnTheCpu, with_everything(), device());
}

TEST_P(FeatureErrors, BadDtypesAreTypeErrors) {
  expect_messages(kBadTypes, with_everything(), device());
  for (const Mistake& mistake : kBadTypes) {
    EXPECT_THROW(expect_rejected(mistake, Call(device(), with_everything()))(), TypeError)
        << mistake.argument;
  }
}

TEST_P(FeatureErrors, InDenseAndPackedBatches) {
  expect_messages(kBadDense, dense(), device());
  expect_messages(kBadPacked, packed(), device());
}

TEST_P(FeatureErrors, InAppendingALatent) {
  expect_messages(kBadLatent, latent(Cache::latent), device());
  expect_messages(kBadLatentApart, latent(Cache::rope_apart), device());
}

TEST_P(FeatureErrors, APlanKeepsToTheFormThatItWasMadeFor) {
  const Scenario of_packed(packed());
  const Scenario of_dense({.requests = lengths({9, 5}), .dims = {32}, .keys = Keys::dense});
  EXPECT_TRUE(
      rejects("cu_seqlens_k", [&] { of_packed.plan(device()).update(of_dense.batch(device())); }));
  Plan plan = of_dense.plan(device());
  EXPECT_TRUE(rejects("cu_seqlens_k", [&] { plan.update(of_packed.batch(device())); }));
  Case in_sequences = of_dense.spec;
  in_sequences.sequences = true;
  EXPECT_TRUE(rejects("q", [&] { Scenario(in_sequences).run(plan, device()); }));
  EXPECT_TRUE(matches_reference(of_dense, of_dense.run(plan, device())));
}

TEST_P(FeatureErrors, RotatedQMayBeTheOutput) {
  Call call(device(), with_everything());
  fresh(call).rotated_q = call.outputs.out;
  call();
  EXPECT_TRUE(matches_reference(call.scenario, call.scenario.collect(call.result)));
}

TEST_P(FeatureErrors, AGpuRefusesFp8ThatIsNotInAlignedRunsOf16) {
  const std::pair<const char*, Case> cases[] = {
      {"k_cache", {.dims = {24, 32}}},
      {"v_cache", {.dims = {32, 40}}},
      {"k_rope_cache", {.dims = {72, 64, Cache::rope_apart}}},
      {"k_cache", {.dims = {32}, .layout = Layout::shifted}},
      {"v_cache", {.dims = {32}, .v_layout = Layout::odd_strides}},
      {"q_rope", {.dims = {80, 64, Cache::rope_apart}}},
      {"q", {.dims = {32}}}};
  for (auto [argument, spec] : cases) {
    SCOPED_TRACE(argument);
    spec.requests = lengths({9, 5});
    spec.precision = kFp8;
    Call call(device(), spec);
    if (device().is_cpu()) {
      call();
      EXPECT_TRUE(matches_reference(call.scenario, call.result));
      continue;
    }
    if (argument[0] == 'q') --(call.inputs.rope ? call.rope().q : call.inputs.q).strides[0];
    EXPECT_TRUE(rejects(argument, call));
    EXPECT_TRUE(rejects("16", call));
    EXPECT_TRUE(call.wrote_nothing());
  }
}

}  // namespace
}  // namespace trunkline::test
