// What a test may choose about the modelled machine.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace trunkline::cuda_model {

/// When asynchronous operations complete, and which threads and blocks run first.
enum class Order {
  earliest,  ///< As soon as they are issued; low indices first.
  latest,    ///< Only when awaited and no thread can run; high indices first.
  random,    ///< As `Machine::seed` has it; the same on every run.
};

struct Machine {
  int devices = 2;
  int sms = 4;
  int major = 9;  ///< Compute capability.
  int minor = 0;
  Order order = Order::latest;
  uint64_t seed = 0;

  static constexpr size_t kMemoryBytes = size_t{8} << 30;

  size_t max_shared_bytes() const {
    if (major == 9 || major == 10) return 227 << 10;
    return (major == 8 && minor == 0 ? 163 : 99) << 10;
  }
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

/// What all host threads have asked for so far. Captured calls count once, and replays never.
struct Counts {
  int launches = 0;
  int allocations = 0;
  size_t allocated_bytes = 0;
  int waits = 0;  ///< Synchronisations, copies to the host, and `cudaFree`.
};

Counts counts();

/// How many device allocations have not been freed.
int live_allocations();

}  // namespace trunkline::cuda_model
