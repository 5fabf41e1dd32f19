#include "cuda/backend.h"

#include <cstring>

#include "core/require.h"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

class Runner final : public plan::Runner {
 public:
  Runner(int device, const Shape& shape) : device_(device), shape_(shape), memory_(device) {
    require_supported(device);
    const OnDevice current(device);
    sm90::prepare(shape);
    model_ = sm90::cost_model(shape, hardware_of(device));
  }

  std::string kernel() const override { return "sm90"; }
  plan::CostModel cost_model() const override { return model_; }

  void check_replaceable(Stream stream) const override {
    const OnDevice current(device_);
    require(!is_capturing(static_cast<cudaStream_t>(stream)),
            "the stream is capturing a CUDA graph, but planning runs on the host. Make the plan "
            "first, and capture only its run.");
    require(!memory_.is_in_a_graph(),
            "this plan's run was captured in a CUDA graph, which an update would leave stale. Make "
            "a new plan and capture again.");
  }

  void load(const Work& work, Stream stream) override {
    const OnDevice current(device_);
    auto* on = static_cast<cudaStream_t>(stream);

    // One copy for all arrays. It is from pageable memory, so it has left `staged_` on return.
    staged_.clear();
    const size_t rows = stage(work.rows, work.row_count);
    const size_t items = stage(work.items, work.item_count);
    const size_t share_begin = stage(work.share_begin, work.shares + 1);
    const size_t pages = stage(work.pages, work.page_count);
    memory_.acquire(on);
    memory_.reserve(staged_.size() + Workspace::bytes(shape_, work), on);
    std::byte* base = memory_.get();
    check(cudaMemcpyAsync(base, staged_.data(), staged_.size(), cudaMemcpyDefault, on),
          "copying the plan");
    memory_.release(on);

    work_ = work;
    work_.rows = reinterpret_cast<const Row*>(base + rows);
    work_.items = reinterpret_cast<const WorkItem*>(base + items);
    work_.share_begin = reinterpret_cast<const int32_t*>(base + share_begin);
    work_.pages = reinterpret_cast<const int32_t*>(base + pages);
    workspace_ = Workspace::in(base + staged_.size(), shape_, work);
  }

  void run(const Problem& problem, Stream stream) override {
    const OnDevice current(device_);
    auto* on = static_cast<cudaStream_t>(stream);
    const Job job{problem, work_, workspace_};
    memory_.acquire(on);
    sm90::attend(job, on);
    if (work_.merged_rows > 0) launch_merge(job, on);
    memory_.release(on);
  }

 private:
  /// Returns the array's offset.
  template <class T>
  size_t stage(const T* array, int64_t count) {
    const size_t offset = staged_.size();
    const auto* bytes = reinterpret_cast<const std::byte*>(array);
    staged_.insert(staged_.end(), bytes, bytes + count * sizeof(T));
    staged_.resize(round_up(staged_.size(), 256));
    return offset;
  }

  int device_;
  Shape shape_;
  plan::CostModel model_{};
  std::vector<std::byte> staged_;
  StreamMemory memory_;
  Work work_;
  Workspace workspace_;
};

}  // namespace

std::unique_ptr<plan::Runner> make_runner(int device, const Shape& shape) {
  return std::make_unique<Runner>(device, shape);
}

void merge(int device, const MergeProblem& problem, Stream stream) {
  require_supported(device);
  const OnDevice current(device);
  launch_merge(problem, static_cast<cudaStream_t>(stream));
}

void append(int device, const AppendProblem& problem, Stream stream) {
  require_supported(device);
  const OnDevice current(device);
  launch_append(problem, static_cast<cudaStream_t>(stream));
}

}  // namespace trunkline::cuda
