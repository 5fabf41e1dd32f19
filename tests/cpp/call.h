// For the tests of bad input.
#pragma once

#include "fixture.h"

namespace trunkline::test {

/// A valid call, for a test to spoil. Its tables are on the host, where bad values throw at once.
struct Call {
  Call(Device on, Case spec) : device(on), scenario(on_host(std::move(spec))) {}

  explicit Call(Device on, Heads heads = {28, 4}, Dims dims = {})
      : Call(on, {.requests = {{.length = 32, .queries = 2, .pages = {1, 2}},
                               {.length = 20, .queries = 3, .pages = {3, 4}}},
                  .heads = heads,
                  .dims = dims}) {}

  static Case on_host(Case spec) {
    spec.index_dtype = DType::int64;
    spec.tables_on_host = true;
    return spec;
  }

  void operator()() const { paged_attention(inputs, batch, outputs, plan, run); }

  bool wrote_nothing() const {
    result.fetch();
    return result.same_bits(scenario.blank_result()) && scenario.is_untouched();
  }

  void set(const Array& table, const Index& index, double value) {
    table.set(index, value);
    batch = scenario.batch(device);
  }

  void use_csr(const std::vector<double>& offsets) {
    page_indptr = Array::of(DType::int32, {std::ssize(offsets)}, offsets);
    batch.page_indptr = page_indptr.on(Device::cpu());
    batch.block_table = View::contiguous(batch.block_table.data, DType::int64, {4});
  }

  Inputs::Rope& rope() { return inputs.rope ? *inputs.rope : inputs.rope.emplace(); }

  void* use_workspace() {
    const std::size_t bytes = workspace_bytes(inputs, batch, plan);
    workspace = allocate(device, bytes);
    plan.workspace = {workspace.get(), bytes, device};
    return workspace.get();
  }

  Device device;
  Device elsewhere = Device::cuda(device.index + 1);
  Array page_indptr;
  std::shared_ptr<void> workspace;
  Scenario scenario;
  Result result = scenario.blank_result();
  Inputs inputs = scenario.inputs(device);
  Batch batch = scenario.batch(device);
  Outputs outputs = result.on(device);
  PlanOptions plan = scenario.spec.plan;
  RunOptions run = scenario.options(device);
};

struct Mistake {
  const char* what;
  const char* argument;
  void (*make)(Call&);
};

/// Returns the spoilt call.
inline Call expect_rejected(const Mistake& mistake, Call call) {
  SCOPED_TRACE(std::string(mistake.argument) + ": " + mistake.what);
  mistake.make(call);
  EXPECT_TRUE(rejects(mistake.argument, call));
  EXPECT_TRUE(call.wrote_nothing());
  return call;
}

}  // namespace trunkline::test
