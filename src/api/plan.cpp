#include "api/plan_impl.h"
#include "api/plan_reuse.h"

namespace trunkline {

Plan::Plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options, Stream stream) {
  const api::Purpose purpose = api::check_plan(inputs, batch, options);
  impl_ = api::make_plan(purpose, api::check_batch(batch, purpose), options,
                         cuda::Lifetime::many_calls, stream);
}

Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() { api::retire_plan(std::move(impl_)); }

void Plan::update(const Batch& batch, Stream stream) {
  impl_->update(api::check_batch(batch, impl_->purpose()), {}, stream);
}

void Plan::run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
               Stream stream) {
  impl_->run(inputs, outputs, options, stream);
}

void Plan::check(Stream stream) const { impl_->check(stream); }
PlanStats Plan::stats(Stream stream) const { return impl_->stats(stream); }
std::string Plan::describe(Stream stream) const { return impl_->describe(stream); }
PlanRanges Plan::ranges() const { return impl_->ranges(); }

size_t workspace_bytes(const Inputs& inputs, const Batch& batch, const PlanOptions& options) {
  const api::Purpose purpose = api::check_plan(inputs, batch, options);
  const plan::BatchArrays arrays = api::check_batch(batch, purpose);
  const api::Sizing sizing({.capacity = options.capacity}, purpose.settings.shape, purpose.device);
  const int64_t tokens = sizing.is_declared() ? 0 : purpose.q_tokens;
  return api::Sizing::workspace_bytes(sizing.capacity_for(arrays, tokens), purpose.settings);
}

void paged_attention(const Inputs& inputs, const Batch& batch, const Outputs& outputs,
                     const PlanOptions& plan_options, const RunOptions& run_options,
                     Stream stream) {
  const api::Purpose purpose = api::check_plan(inputs, batch, plan_options);
  const plan::BatchArrays arrays = api::check_batch(batch, purpose);
  if (Plan::Impl* recent = api::recent_plan(purpose, arrays, plan_options, stream)) {
    return recent->run(inputs, outputs, run_options, stream);
  }
  auto plan = api::make_plan(purpose, arrays, plan_options, cuda::Lifetime::one_call, stream);
  plan->run(inputs, outputs, run_options, stream);
  api::retire_plan(std::move(plan));
}

}  // namespace trunkline
