#include "cuda/backend.h"

#include "core/require.h"
#include "cuda/kernels.h"
#include "cuda/stream_memory.h"

namespace trunkline::cuda {
namespace {

class Runner final : public plan::Runner {
 public:
  Runner(int device, const Shape& shape) : device_(device), shape_(shape) {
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
    require(!memory_ || !memory_->is_in_a_graph(),
            "this plan's run was captured in a CUDA graph, which an update would leave stale. Make "
            "a new plan and capture again.");
  }

  void load(const Work& work, Stream stream) override {
    const OnDevice current(device_);
    auto* on = static_cast<cudaStream_t>(stream);

    staged_.clear();
    const size_t rows = stage(work.rows, work.row_count);
    const size_t items = stage(work.items, work.item_count);
    const size_t share_begin = stage(work.share_begin, work.shares + 1);
    const size_t pages = stage(work.pages, work.page_count);
    const size_t bytes = staged_.size() + Workspace::bytes(shape_, work);
    std::unique_ptr<StreamMemory> larger;
    if (!memory_ || memory_->bytes() < bytes) {
      larger = std::make_unique<StreamMemory>(device_, with_room_to_grow(bytes), on);
    }
    StreamMemory& memory = larger ? *larger : *memory_;
    std::byte* base = memory.data();
    memory.acquire(on);
    copy(device_, base, staged_.data(), staged_.size(), stream);
    if (larger) memory_ = std::move(larger);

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
    memory_->acquire(on);
    sm90::attend(job, on);
    if (work_.merged_rows > 0) launch_merge(job, on);
    memory_->release(on);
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
  std::unique_ptr<StreamMemory> memory_;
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
