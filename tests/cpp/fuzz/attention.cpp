#include <cmath>

#include "cases/cases.h"
#include "fuzz/mistakes.h"
#include "fuzz/trials.h"
#include "support/reference.h"
#include "support/training.h"

namespace trunkline::test {
namespace {

constexpr Device kCpu = Device::cpu();

Arguments arguments_of(const Scenario& scenario) {
  return {scenario.inputs(kCpu), scenario.batch(kCpu), scenario.spec.plan, scenario.options(kCpu)};
}

void expect_no(const std::string& fault, const Scenario& in) {
  expect(fault.empty(), fault + ", in case " + in.spec.name);
}

/// A changed call may rightly read what the valid one must not.
void replace_poison(const Array& array) {
  const View view = array.on(kCpu);
  if (array.rank() < 2 || view.data == nullptr) return;
  Index end{1, 1, 1, 1};
  for (int axis = 0; axis < array.rank(); ++axis) end[axis] = array.size(axis);
  for (std::int64_t i = 0; i < end[0] * end[1] * end[2] * end[3]; ++i) {
    const Index at{i % end[0], i / end[0] % end[1], i / end[0] / end[1] % end[2],
                   i / end[0] / end[1] / end[2]};
    if (std::isnan(array.get(at))) array.set(at, static_cast<double>(i % 13 - 6) / 4);
  }
}

}  // namespace

bool try_attention(Dice& dice) {
  set_num_threads(dice.among({1, 1, 3}));
  const Scenario scenario(small_mix(dice));
  Plan plan = scenario.plan(kCpu);
  const Result result = scenario.run(plan, kCpu);
  expect_no(Reference(scenario).first_fault(result), scenario);

  std::vector<Array> arrays{result.out, result.lse};
  for (const Array& array : scenario.tensors().all()) arrays.push_back(array);
  if (scenario.rotated_q.exists()) arrays.push_back(scenario.rotated_q);
  for (const Array& array : arrays) replace_poison(array);
  result.lse.fill(0);

  Arguments call = arguments_of(scenario);
  MutableView out = result.out.on(kCpu);
  MutableView lse = result.lse.on(kCpu);
  const bool keeps_the_plan = dice.one_in(3);
  Mistakes mistakes(dice, call, arrays);
  mistakes.include(&out);
  mistakes.include(&lse);
  mistakes.make();
  if (keeps_the_plan) call.plan = scenario.spec.plan;
  const bool has_own_workspace = dice.one_in(4);
  if (is_refused([&] {
        if (keeps_the_plan) {
          plan.update(call.batch);
          return plan.run(call.inputs, {out, lse}, call.run);
        }
        PlanOptions options = call.plan;
        std::shared_ptr<void> workspace;
        if (has_own_workspace) {
          const std::size_t bytes =
              std::min<std::size_t>(workspace_bytes(call.inputs, call.batch, options), 1 << 24);
          workspace = allocate(kCpu, bytes);
          options.workspace = Buffer{workspace.get(), bytes};
        }
        paged_attention(call.inputs, call.batch, {out, lse}, options, call.run);
      })) {
    expect(mistakes.nothing_was_written(), "a refused call wrote something");
    return true;
  }

  if (is_vast(out)) return false;
  const Result changed{copy_of(out, 3), copy_of(lse, 2)};
  mistakes.undo_writes();  // since out may be q
  std::optional<Scenario> meant = read_scenario(call, scenario);
  // Changed tables may append into pages that other requests read.
  if (!meant || call.inputs.appended) return false;
  meant->spec.fp32_out = out.dtype == DType::float32;
  expect_no(Reference(*meant).first_fault(changed), *meant);
  return false;
}

bool try_backward(Dice& dice) {
  set_num_threads(dice.among({1, 1, 3}));
  const Case spec = small_training(dice);
  BackwardCall valid(Training{spec}, kCpu);
  const Scenario& scenario = valid.training.scenario;
  valid();
  expect_no(GradientReference(valid.training, kCpu).first_fault(valid.derived), scenario);

  std::vector<Array> arrays(valid.derived.arrays.begin(), valid.derived.arrays.end());
  for (const Array& array : arrays) array.poison();
  arrays.insert(arrays.end(), {scenario.q, scenario.k_cache, scenario.v_cache});
  Arguments call = arguments_of(scenario);
  Upstream& upstream = valid.upstream;
  Gradients& gradients = valid.gradients;
  Mistakes mistakes(dice, call, arrays);
  for (View* view : {&upstream.out, &upstream.d_out, &upstream.lse}) mistakes.include(view);
  if (upstream.d_lse) mistakes.include(&*upstream.d_lse);
  for (auto* view : {&gradients.d_q, &gradients.d_k, &gradients.d_v}) mistakes.include(view);
  if (gradients.d_sink_logits) mistakes.include(&*gradients.d_sink_logits);
  mistakes.make();
  if (is_refused([&] {
        attention_backward(call.inputs, call.batch, upstream, gradients, call.plan, call.run);
      })) {
    expect(mistakes.nothing_was_written(), "a refused call wrote something");
    return true;
  }
  read_scenario(call, scenario);
  return false;
}

}  // namespace trunkline::test
