// What a test may choose about the modelled machine.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>

namespace trunkline::cuda_model {

/// When asynchronous operations complete, and which threads and blocks run first.
enum class Order {
  earliest,  ///< As soon as they are issued; low indices first.
  latest,    ///< Only when awaited and no thread can run; high indices first.
  random,    ///< As `Machine::seed` has it; the same on every run.
};

struct Machine {
  int devices = 1;
  int sms = 4;
  int major = 9;  ///< Compute capability.
  int minor = 0;
  Order order = Order::latest;
  uint64_t seed = 0;
};

/// The machine in force. Change it only while no other thread calls CUDA.
Machine& machine();

/// Puts a machine in force until the end of the scope.
class ScopedMachine {
 public:
  explicit ScopedMachine(const Machine& chosen) : before_(machine()) { machine() = chosen; }
  ScopedMachine(const ScopedMachine&) = delete;
  ~ScopedMachine() { machine() = before_; }

 private:
  Machine before_;
};

/// Marks a stream as capturing a graph until the end of the scope. Its work still runs at once,
/// but synchronising and allocating are errors.
class ScopedCapture {
 public:
  explicit ScopedCapture(cudaStream_t stream);
  ScopedCapture(const ScopedCapture&) = delete;
  ~ScopedCapture();

  /// What the captured work has asked the graph to keep lives as long as this.
  std::shared_ptr<void> graph() const;

 private:
  cudaStream_t stream_;
};

/// How many device allocations have not been freed.
int live_allocations();

}  // namespace trunkline::cuda_model
