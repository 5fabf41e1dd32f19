// A stack that can be left and returned to.
#pragma once

#include <cstddef>

// swapcontext makes a system call on every switch, so x86-64 has a switch of its own.
#if defined(__x86_64__) && defined(__ELF__)
#define TL_OWN_CONTEXT_SWITCH
#else
#include <ucontext.h>
#endif

namespace trunkline::cuda_model {

class Fiber {
 public:
  /// Stands for the stack of the host thread that switches away from it.
  Fiber() = default;

  /// A new stack, which calls `job` over and over. That must not throw.
  explicit Fiber(void (*job)(Fiber& self));

  Fiber(const Fiber&) = delete;
  ~Fiber();

  /// Called on this fiber. Returns when another switches back to it.
  void switch_to(Fiber& next);

 private:
  [[noreturn]] static void serve();

#ifdef TL_OWN_CONTEXT_SWITCH
  void* stack_pointer_ = nullptr;
#else
  ucontext_t registers_;
#endif
  void (*job_)(Fiber&) = nullptr;
  void* mapping_ = nullptr;
  const void* stack_ = nullptr;  // AddressSanitizer must be told which stack is in use
  size_t stack_bytes_ = 0;
};

}  // namespace trunkline::cuda_model
