#include "cuda/backend.h"

#include "core/require.h"
#include "cuda/dispatch.h"
#include "cuda/stream_memory.h"
#include "cuda/upload.h"

namespace trunkline::cuda {
namespace {

class Runner final : public plan::Runner {
 public:
  Runner(int device, const Shape& shape, int sm_margin, Lifetime lifetime)
      : device_(device),
        lifetime_(lifetime),
        hardware_(hardware_of(device, sm_margin)),
        kernel_(kernel_for(device)) {
    const OnDevice current(device);
    model_ = kernel_.prepare(shape, hardware_);
    prepare_planner(hardware_);
  }

  std::string kernel() const override { return kernel_.name; }
  plan::CostModel cost_model() const override { return model_; }

  bool is_capturing(Stream stream) const override { return cuda::is_capturing(device_, stream); }
  bool is_captured() const override { return memory_ && memory_->is_in_a_graph(); }

  void update(const plan::BatchArrays& batch, const plan::Settings& settings,
              const plan::Room& room, Stream stream) override {
    if (batch.is_on_host()) check_on_host(batch, settings);
    const OnDevice current(device_);
    auto* on = static_cast<cudaStream_t>(stream);
    const UploadedBatch uploaded(batch, settings.shape.page_size, device_, on);

    std::unique_ptr<StreamMemory> larger;
    if (!memory_ || room.capacity != capacity_) {
      const size_t bytes = PlanMemory::at(nullptr, room, settings).bytes;
      larger = std::make_unique<StreamMemory>(device_, bytes, lifetime_, on);
      larger->acquire(on);
    }
    // Even if it is about to go: the turns that it orders also guard a caller's workspace.
    if (memory_) memory_->acquire(on);
    if (larger) {
      memory_ = std::move(larger);
      arrays_ = PlanMemory::at(memory_->data(), room, settings);
      capacity_ = room.capacity;
    }
    launch_planner(uploaded.arrays(), settings, arrays_, hardware_, on);
    memory_->release(on);
  }

  Work work() const override { return arrays_.work(); }

  void run(const Problem& problem, const AppendProblem* append, Stream stream) override {
    const OnDevice current(device_);
    auto* on = static_cast<cudaStream_t>(stream);
    const Job job{problem, arrays_.work(), arrays_.workspace};
    memory_->acquire(on);
    if (append != nullptr) launch_append(*append, on);
    kernel_.attend(job, hardware_, on);
    launch_merge(job, hardware_, on);
    memory_->release(on);
  }

  plan::Fault fault(Stream stream) override {
    const plan::Fetched fetched = fetch_sizes(stream);
    const plan::Fault& fault = fetched.planned.requests.fault;
    const Tally& tally = *fetched.planned.work.tally;
    if (fault.exists()) return fault;
    if (!tally.is_valid) return {.kind = plan::Fault::Kind::never_planned};
    if (tally.short_q < 0) return {};
    return {.kind = plan::Fault::Kind::other_q, .value = tally.short_q, .context = tally.tokens};
  }

  plan::Fetched fetch(Stream stream) override {
    plan::Fetched fetched = fetch_sizes(stream);
    plan::Planned& planned = fetched.planned;
    Work& work = planned.work;
    const plan::Kept& kept = arrays_.kept;
    const auto bring = [&](const auto* from, int64_t count) {
      return to_host(fetched.memory, from, count, stream);
    };
    planned.forest.nodes = bring(arrays_.nodes, planned.forest.node_count());
    work.rows = bring(kept.rows, work.tally->rows);
    work.items = bring(kept.items, work.tally->items);
    work.share_begin = bring(kept.share_begin, model_.max_shares() + 1);
    work.pages = planned.requests.pages = bring(kept.pages, planned.requests.page_count);
    return fetched;
  }

  size_t bytes_held() const override { return checker_.bytes_held(); }

 private:
  /// Values that the host has are checked there, so that a bad one is an error at once.
  void check_on_host(const plan::BatchArrays& batch, plan::Settings settings) {
    settings.share = false;
    checker_.rewind();
    plan::refuse(plan::read_batch(checker_, batch, settings).fault, settings.shape);
  }

  template <class T>
  T* to_host(plan::HostExecutor& memory, const T* from, int64_t count, Stream stream) const {
    T* to = memory.allocate<T>(count);
    if (count > 0) copy(device_, to, from, count * sizeof(T), stream);
    return to;
  }

  plan::Fetched fetch_sizes(Stream stream) {
    require(!is_capturing(stream),
            "the stream is capturing a CUDA graph, but check, stats and printing must wait for the "
            "GPU. Call them outside the capture.");
    const OnDevice current(device_);
    memory_->acquire(static_cast<cudaStream_t>(stream));
    plan::Fetched fetched;
    fetched.planned = *to_host(fetched.memory, arrays_.planned, 1, stream);
    fetched.planned.work.tally = to_host(fetched.memory, arrays_.kept.tally, 1, stream);
    return fetched;
  }

  int device_;
  Lifetime lifetime_;
  Hardware hardware_;
  const AttendKernel& kernel_;
  plan::CostModel model_{};
  plan::HostExecutor checker_;
  plan::Extent capacity_;
  std::unique_ptr<StreamMemory> memory_;
  PlanMemory arrays_{};
};

}  // namespace

std::string_view kernel_name(int device) { return kernel_for(device).name; }

bool is_capturing(int device, Stream stream) {
  const OnDevice current(device);
  return is_capturing(static_cast<cudaStream_t>(stream));
}

std::unique_ptr<plan::Runner> make_runner(int device, const Shape& shape, int sm_margin,
                                          Lifetime lifetime) {
  return std::make_unique<Runner>(device, shape, sm_margin, lifetime);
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

void move_pages(int device, const PageMemory& to, const PageMemory& from,
                std::span<const PageMove> moves, Stream stream) {
  require_supported(device);
  const OnDevice current(device);
  launch_page_moves(to, from, moves, static_cast<cudaStream_t>(stream));
}

}  // namespace trunkline::cuda
