// A stack that can be left and returned to.
#pragma once

#include <cstddef>
#include <functional>

// swapcontext makes a system call on every switch, so x86-64 has a switch of its own.
#if defined(__x86_64__) && defined(__ELF__)
#define TL_OWN_CONTEXT_SWITCH
#else
#include <ucontext.h>
#endif

namespace trunkline::cuda_model {

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  ~Fiber();

  /// Gives an idle fiber its next job, which must not throw.
  void assign(const std::function<void()>& job) { job_ = &job; }

  /// Runs the job until it suspends or ends.
  void resume();

  /// Called by the job: returns from `resume`.
  void suspend();

 private:
  struct Context {
#ifdef TL_OWN_CONTEXT_SWITCH
    void* stack_pointer = nullptr;
#else
    ucontext_t registers;
#endif
    const void* stack = nullptr;  // AddressSanitizer must be told which stack is in use
    size_t stack_bytes = 0;
  };

  [[noreturn]] static void serve();
  static void transfer(Context& from, Context& to);

  void* mapping_;
  Context inside_;
  Context outside_;
  const std::function<void()>* job_ = nullptr;
};

}  // namespace trunkline::cuda_model
