// Bad input to attention: the error names the argument, and nothing is written.
#include <cmath>

#include "call.h"

namespace trunkline::test {
namespace {

constexpr double kWrapsToOne = 0x1p32 + 1;

// clang-format off
constexpr Mistake kBadValues[] = {
    {"longer than its row", "seq_lens", [](Call& c) { c.set(c.scenario.seq_lens, {0}, 33); }},
    {"negative", "seq_lens", [](Call& c) { c.set(c.scenario.seq_lens, {1}, -1); }},
    {"past 32 bits", "seq_lens", [](Call& c) { c.set(c.scenario.seq_lens, {1}, kWrapsToOne); }},
    {"more than the table has rows", "seq_lens", [](Call& c) { c.batch.block_table.shape[0] = 1; }},
    {"wrong rank", "seq_lens", [](Call& c) { c.batch.seq_lens.rank = 2; }},
    {"the page count", "block_table", [](Call& c) { c.set(c.scenario.block_table, {1, 1}, 5); }},
    {"negative", "block_table", [](Call& c) { c.set(c.scenario.block_table, {0, 0}, -1); }},
    {"past 32 bits", "block_table",
     [](Call& c) { c.set(c.scenario.block_table, {0, 1}, kWrapsToOne); }},
    {"wrong rank", "block_table", [](Call& c) { c.batch.block_table.rank = 1; }},
    {"on another device", "block_table", [](Call& c) { c.batch.block_table.device = c.elsewhere; }},
    {"falling", "page_indptr", [](Call& c) { c.use_csr({0, 2, 1}); }},
    {"negative", "page_indptr", [](Call& c) { c.use_csr({-1, 2, 4}); }},
    {"past the table", "page_indptr", [](Call& c) { c.use_csr({0, 2, 5}); }},
    {"too short", "page_indptr", [](Call& c) { c.use_csr({0, 2}); }},
    {"longer than its CSR row", "seq_lens", [](Call& c) { c.use_csr({0, 1, 4}); }},
    {"a matrix for CSR", "block_table", [](Call& c) { c.batch.page_indptr = c.batch.cu_seqlens_q; }},
    {"falling", "cu_seqlens_q", [](Call& c) { c.set(c.scenario.cu_seqlens_q, {1}, 6); }},
    {"not from 0", "cu_seqlens_q", [](Call& c) { c.set(c.scenario.cu_seqlens_q, {0}, 1); }},
    {"past q", "cu_seqlens_q", [](Call& c) { c.set(c.scenario.cu_seqlens_q, {2}, 6); }},
    {"over the limit", "cu_seqlens_q",
     [](Call& c) { c.set(c.scenario.cu_seqlens_q, {2}, 0x1p40); }},
    {"too short", "cu_seqlens_q", [](Call& c) { c.batch.cu_seqlens_q->shape[0] = 2; }},
    {"more tokens than requests", "q", [](Call& c) { c.batch.cu_seqlens_q.reset(); }},
    {"wrong rank", "q", [](Call& c) { c.inputs.q.rank = 2; }},
    {"null", "q", [](Call& c) { c.inputs.q.data = nullptr; }},
    {"30 heads on 4", "q", [](Call& c) { c.inputs.q.shape[1] = c.outputs.out.shape[1] = 30; }},
    {"dim unlike K's", "q", [](Call& c) { c.inputs.q.shape[2] = 64; }},
    {"dim of 100", "k_cache",
     [](Call& c) { c.inputs.q.shape[2] = c.inputs.k_cache.shape[3] = 100; }},
    {"dim of 584", "k_cache",
     [](Call& c) { c.inputs.q.shape[2] = c.inputs.k_cache.shape[3] = 584; }},
    {"strided rows", "q", [](Call& c) { c.inputs.q.strides[2] = 2; }},
    {"on another device", "q", [](Call& c) { c.inputs.q.device = c.elsewhere; }},
    {"no heads", "k_cache",
     [](Call& c) { c.inputs.k_cache.shape[2] = c.inputs.v_cache.shape[2] = 0; }},
    {"pages of 0", "k_cache",
     [](Call& c) { c.inputs.k_cache.shape[1] = c.inputs.v_cache.shape[1] = 0; }},
    {"fewer pages than K", "v_cache", [](Call& c) { c.inputs.v_cache.shape[0] = 4; }},
    {"fewer heads than K", "v_cache", [](Call& c) { c.inputs.v_cache.shape[2] = 2; }},
    {"dim of 12", "v_cache", [](Call& c) { c.inputs.v_cache.shape[3] = 12; }},
    {"dim of 520", "v_cache", [](Call& c) { c.inputs.v_cache.shape[3] = 520; }},
    {"transposed", "v_cache",
     [](Call& c) { std::swap(c.inputs.v_cache.strides[1], c.inputs.v_cache.strides[3]); }},
    {"too few tokens", "out", [](Call& c) { c.outputs.out.shape[0] = 4; }},
    {"strided rows", "out", [](Call& c) { c.outputs.out.strides[2] = 2; }},
    {"on another device", "out", [](Call& c) { c.outputs.out.device = c.elsewhere; }},
    {"expanded", "out", [](Call& c) { c.outputs.out.strides[0] = 0; }},
    {"too few heads", "lse", [](Call& c) { c.outputs.lse->shape[1] = 4; }},
    {"below -1", "window", [](Call& c) { c.plan.window.left = -2; }},
    {"negative", "num_splits", [](Call& c) { c.plan.num_splits = -1; }},
    {"with batch_invariant", "num_splits",
     [](Call& c) { c.plan = {.num_splits = 2, .batch_invariant = true}; }},
    {"negative", "sm_margin", [](Call& c) { c.plan.sm_margin = -1; }},
    {"negative", "capacity", [](Call& c) { c.plan.capacity = {-1, 5}; }},
    {"over the limit", "capacity", [](Call& c) { c.plan.capacity = {2, std::int64_t{1} << 40}; }},
    {"pages over the limit", "capacity",
     [](Call& c) { c.plan.capacity = {2, 5, std::int64_t{1} << 62}; }},
    {"null", "workspace", [](Call& c) { c.plan.workspace = {nullptr, 1U << 30, c.device}; }},
    {"on another device", "workspace",
     [](Call& c) { c.plan.workspace = {&c, 1U << 30, c.elsewhere}; }},
    {"NaN", "scale", [](Call& c) { c.run.scale = NAN; }},
};

constexpr Mistake kBadTypes[] = {
    {"integer", "q", [](Call& c) { c.inputs.q.dtype = DType::int32; }},
    {"fp16 over bf16", "q", [](Call& c) { c.inputs.q.dtype = DType::float16; }},
    {"unlike K's", "v_cache", [](Call& c) { c.inputs.v_cache.dtype = DType::float16; }},
    {"floating", "block_table", [](Call& c) { c.batch.block_table.dtype = DType::float32; }},
    {"floating", "seq_lens", [](Call& c) { c.batch.seq_lens.dtype = DType::float32; }},
    {"floating", "cu_seqlens_q", [](Call& c) { c.batch.cu_seqlens_q->dtype = DType::float32; }},
    {"unlike q's", "out", [](Call& c) { c.outputs.out.dtype = DType::float16; }},
    {"16-bit", "lse", [](Call& c) { c.outputs.lse->dtype = DType::bfloat16; }},
};

// These spoil a `with_rope`.
constexpr Mistake kBadRopes[] = {
    {"wrong rank", "q_rope", [](Call& c) { c.rope().q.rank = 2; }},
    {"null", "q_rope", [](Call& c) { c.rope().q.data = nullptr; }},
    {"too few tokens", "q_rope", [](Call& c) { c.rope().q.shape[0] = 4; }},
    {"too few heads", "q_rope", [](Call& c) { c.rope().q.shape[1] = 2; }},
    {"dim unlike K's", "q_rope", [](Call& c) { c.rope().q.shape[2] = 32; }},
    {"strided rows", "q_rope", [](Call& c) { c.rope().q.strides[2] = 2; }},
    {"on another device", "q_rope", [](Call& c) { c.rope().q.device = c.elsewhere; }},
    {"under out", "q_rope", [](Call& c) { c.rope().q.data = c.outputs.out.data; }},
    {"under lse", "q_rope", [](Call& c) { c.rope().q.data = c.outputs.lse->data; }},
    {"in the workspace", "q_rope", [](Call& c) { c.rope().q.data = c.use_workspace(); }},
    {"wrong rank", "k_rope_cache", [](Call& c) { c.rope().k_cache.rank = 3; }},
    {"too few pages", "k_rope_cache", [](Call& c) { c.rope().k_cache.shape[0] = 4; }},
    {"smaller pages", "k_rope_cache", [](Call& c) { c.rope().k_cache.shape[1] = 8; }},
    {"too few heads", "k_rope_cache", [](Call& c) { c.rope().k_cache.shape[2] = 1; }},
    {"dim of 0", "k_rope_cache", [](Call& c) { c.rope().q.shape[2] = c.rope().k_cache.shape[3] = 0; }},
    {"dim of 12", "k_rope_cache",
     [](Call& c) { c.rope().q.shape[2] = c.rope().k_cache.shape[3] = 12; }},
    {"dim of 72", "k_rope_cache",
     [](Call& c) { c.rope().q.shape[2] = c.rope().k_cache.shape[3] = 72; }},
    {"strided rows", "k_rope_cache", [](Call& c) { c.rope().k_cache.strides[3] = 2; }},
    {"on another device", "k_rope_cache", [](Call& c) { c.rope().k_cache.device = c.elsewhere; }},
    {"under out", "k_rope_cache", [](Call& c) { c.rope().k_cache.data = c.outputs.out.data; }},
    {"in the workspace", "k_rope_cache", [](Call& c) { c.rope().k_cache.data = c.use_workspace(); }},
    {"another array", "v_cache", [](Call& c) { c.inputs.v_cache.data = c.rope().k_cache.data; }},
    {"other strides", "v_cache", [](Call& c) { c.inputs.v_cache.strides[0] = 0; }},
    {"only part of K", "v_cache",
     [](Call& c) { c.inputs.v_cache.shape[3] = c.outputs.out.shape[2] = 64; }},
};

constexpr Mistake kBadRopeTypes[] = {
    {"unlike q's", "q_rope", [](Call& c) { c.rope().q.dtype = DType::float16; }},
    {"unlike K's", "k_rope_cache", [](Call& c) { c.rope().k_cache.dtype = DType::float16; }},
};
// clang-format on

Call with_rope(Device device) { return Call(device, {4, 2}, {192, 128, Cache::rope_apart}); }

ON_EVERY_BACKEND(Errors);

TEST_P(Errors, BadValuesAreNamedAndLeaveTheProcessUsable) {
  for (const Mistake& mistake : kBadValues) expect_rejected(mistake, Call(device()));

  const Call valid(device());
  valid();
  valid.result.fetch();
  EXPECT_TRUE(matches_reference(valid.scenario, valid.result));
}

TEST_P(Errors, BadDtypesAreTypeErrors) {
  for (const Mistake& mistake : kBadTypes) {
    const Call call = expect_rejected(mistake, Call(device()));
    EXPECT_THROW(call(), TypeError) << mistake.argument << ": " << mistake.what;
  }
}

TEST_P(Errors, RunRejectsInputsUnlikeThePlanned) {
  // Each is consistent in itself, and would take the plan's items out of bounds.
  const Case planned{.requests = copies(4, 40)};
  const std::pair<const char*, Case> others[] = {
      {"q", {.requests = copies(4, 40) + lengths({0})}},
      {"q", {.requests = copies(4, 40), .heads = {4, 2}}},
      {"q", {.requests = copies(4, 40), .precision = kFp16}},
      {"k_cache", {.requests = copies(4, 16)}},
      {"k_cache", {.requests = copies(4, 20), .page_size = 8}},
      {"v_cache", {.requests = copies(4, 40), .dims = {128, 256}}},
  };
  Plan plan = Scenario(planned).plan(device());
  for (const auto& [argument, spec] : others) {
    const Scenario other(spec);
    EXPECT_TRUE(rejects(argument, [&] { other.run(plan, device()); }));
  }
}

TEST_P(Errors, ABadRotaryPartIsNamed) {
  for (const Mistake& mistake : kBadRopes) expect_rejected(mistake, with_rope(device()));
  for (const Mistake& mistake : kBadRopeTypes) {
    const Call call = expect_rejected(mistake, with_rope(device()));
    EXPECT_THROW(call(), TypeError) << mistake.argument << ": " << mistake.what;
  }

  const Call valid = with_rope(device());
  valid();
  valid.result.fetch();
  EXPECT_TRUE(matches_reference(valid.scenario, valid.result));
}

TEST_P(Errors, AGpuRefusesWideDimsThatOnlyTheCpuTakes) {
  for (const auto& [argument, dims] : {std::pair{"v_cache", Dims{576, 512}},
                                       {"k_cache", {264, 64}},
                                       {"v_cache", {64, 264}},
                                       {"k_cache", {576, 504, Cache::latent}},
                                       {"k_cache", {576, 8, Cache::latent}}}) {
    SCOPED_TRACE(std::to_string(dims.qk) + "/" + std::to_string(dims.v));
    const Call call(device(), {7, 1}, dims);
    if (device().is_cpu()) {
      call();
      EXPECT_TRUE(matches_reference(call.scenario, call.result));
    } else {
      EXPECT_TRUE(rejects(argument, call));
      EXPECT_TRUE(call.wrote_nothing());
    }
  }
}

Scenario one_request(Dims dims) {
  return Scenario({.requests = lengths({20}), .heads = {2, 1}, .dims = dims});
}

TEST_P(Errors, APlanForALatentTakesBothItsFormsAndNothingElse) {
  const Scenario joined = one_request({192, 128, Cache::latent});
  const Scenario apart = one_request({192, 128, Cache::rope_apart});
  const Scenario separate = one_request({192, 128});
  Plan for_latent = apart.plan(device());
  EXPECT_TRUE(rejects("v_cache", [&] { separate.run(for_latent, device()); }));
  EXPECT_TRUE(matches_reference(joined, joined.run(for_latent, device())));
  const Scenario narrower = one_request({160, 128, Cache::rope_apart});
  EXPECT_TRUE(rejects("k_cache", [&] { narrower.run(for_latent, device()); }));

  Plan for_separate = separate.plan(device());
  EXPECT_TRUE(rejects("k_rope_cache", [&] { apart.run(for_separate, device()); }));
  EXPECT_TRUE(matches_reference(joined, joined.run(for_separate, device())));
}

TEST_P(Errors, OutMayBeQButNotThePartOfItThatMeetsV) {
  for (const Dims dims : {Dims{512, 512, Cache::latent}, {576, 512, Cache::rope_apart}}) {
    Call call(device(), {7, 1}, dims);
    const Reference reference(call.scenario);
    call.outputs.out = call.scenario.q.on(device());
    call();
    const Result in_place{call.scenario.q, call.result.lse};
    in_place.fetch();
    EXPECT_EQ(reference.first_fault(in_place), "") << dims.qk;
  }
  Call call(device(), {7, 1}, {576, 512, Cache::latent});
  call.outputs.out = call.scenario.q.slice(2, 0, 512).on(device());
  EXPECT_TRUE(rejects("out", call));
}

}  // namespace
}  // namespace trunkline::test
