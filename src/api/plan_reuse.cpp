#include "api/plan_reuse.h"

#include <algorithm>
#include <vector>

#include "api/plan_impl.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace trunkline::api {
namespace {

/// This thread's T. Null once that is destroyed, since other destructors may still call us.
template <class T>
T* of_this_thread() {
  thread_local bool has_ended = false;
  struct Holder {
    T value;
    ~Holder() { has_ended = true; }
  };
  if (has_ended) return nullptr;
  thread_local Holder holder;
  return &holder.value;
}

/// Faulting in fresh memory takes longer than planning, or than a small call. So each thread keeps
/// the last CPU plan that it dropped, unless that is large, as the home of its next. A GPU's memory
/// comes from a pool.
class SparePlan {
 public:
  static std::unique_ptr<Plan::Impl> take(const Shape& shape) {
    auto* spare = of_this_thread<SparePlan>();
    if (spare && spare->plan_ && spare->plan_->serves_on_cpu(shape)) return std::move(spare->plan_);
    return std::make_unique<Plan::Impl>(cpu::make_runner(shape));
  }

  static void offer(std::unique_ptr<Plan::Impl> plan) {
    constexpr size_t kMaxBytes = size_t{32} << 20;
    if (!plan || !plan->is_on_cpu() || plan->bytes_held() > kMaxBytes) return;
    if (auto* spare = of_this_thread<SparePlan>()) spare->plan_ = std::move(plan);
  }

 private:
  std::unique_ptr<Plan::Impl> plan_;
};

/// On a GPU, planning a prefill can take as long as running it. A batch without arrays follows from
/// shapes alone, so each thread keeps its last few such plans, for the next layer.
class RecentPlans {
 public:
  /// Null if the plan is not of that kind.
  static Plan::Impl* find_or_make(const Purpose& purpose, const plan::BatchArrays& batch,
                                  const PlanOptions& options, Stream stream) {
    if (purpose.device.is_cpu() || options.capacity || options.workspace) return nullptr;
    const plan::Extent extent{batch.size, purpose.q_tokens, batch.table_entries()};
    if (batch.any([](const IndexArray& array) { return array.is_given; }) ||
        Sizing::workspace_bytes(extent, purpose.settings) > kMaxWorkspaceBytes ||
        cuda::is_capturing(purpose.device.index, stream)) {
      return nullptr;
    }

    auto* recent = of_this_thread<RecentPlans>();
    if (recent == nullptr) return nullptr;
    std::vector<Entry>& entries = recent->entries_;
    const Key key{purpose, options.sm_margin, cuda::kernel_name(purpose.device.index), stream};
    const auto known = std::ranges::find(entries, key, &Entry::key);
    if (known != entries.end()) return known->plan.get();
    if (entries.size() == kMaxPlans) entries.erase(entries.begin());
    entries.push_back(
        {key, make_plan(purpose, batch, options, cuda::Lifetime::many_calls, stream)});
    return entries.back().plan.get();
  }

 private:
  static constexpr size_t kMaxPlans = 2;  // layers with and without a window often alternate
  static constexpr size_t kMaxWorkspaceBytes = size_t{128} << 20;

  struct Key {
    Purpose purpose;
    int sm_margin;
    std::string_view kernel;
    Stream stream;

    friend bool operator==(const Key&, const Key&) = default;
  };

  struct Entry {
    Key key;
    std::unique_ptr<Plan::Impl> plan;
  };

  std::vector<Entry> entries_;
};

}  // namespace

std::unique_ptr<Plan::Impl> make_plan(const Purpose& purpose, const plan::BatchArrays& batch,
                                      const PlanOptions& options, cuda::Lifetime lifetime,
                                      Stream stream) {
  const Shape& shape = purpose.settings.shape;
  const Sizing sizing(options, shape, purpose.device);
  auto plan = purpose.device.is_cpu()
                  ? SparePlan::take(shape)
                  : std::make_unique<Plan::Impl>(cuda::make_runner(purpose.device.index, shape,
                                                                   options.sm_margin, lifetime));
  plan->start(purpose, sizing);
  plan->update(batch, purpose.q_tokens, stream);
  return plan;
}

void retire_plan(std::unique_ptr<Plan::Impl> plan) { SparePlan::offer(std::move(plan)); }

Plan::Impl* recent_plan(const Purpose& purpose, const plan::BatchArrays& batch,
                        const PlanOptions& options, Stream stream) {
  return RecentPlans::find_or_make(purpose, batch, options, stream);
}

}  // namespace trunkline::api
