#include "device/fiber.h"

#include <sys/mman.h>

#include <new>

// Weak, and so null unless the program runs under AddressSanitizer.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** stack, size_t* bytes);
}

#ifdef TL_OWN_CONTEXT_SWITCH
extern "C" void trunkline_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl trunkline_switch_stack
  .hidden trunkline_switch_stack
  .type trunkline_switch_stack, @function
trunkline_switch_stack:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  pushq %\saved
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  popq %\saved
  .endr
  ret
  .popsection
)");
#endif

namespace trunkline::cuda_model {
namespace {

constexpr size_t kGuardBytes = 64 << 10;
constexpr size_t kStackBytes = 512 << 10;

Fiber* left = nullptr;
Fiber* entered = nullptr;

// Stacks that all began at the same offset in a page would compete for a few cache sets.
size_t next_stagger_bytes() {
  static size_t fibers = 0;
  return fibers++ * 17 % 1024 * 64;
}

}  // namespace

Fiber::Fiber(void (*job)(Fiber&))
    : job_(job),
      mapping_(mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(mapping_, kGuardBytes, PROT_NONE);
  char* stack = static_cast<char*>(mapping_) + kGuardBytes;
  stack_ = stack;
  stack_bytes_ = kStackBytes - next_stagger_bytes();
#ifdef TL_OWN_CONTEXT_SWITCH
  // The first switch pops six registers and returns into `serve`, whose own return address is null.
  void** frame = reinterpret_cast<void**>(stack + stack_bytes_) - 8;
  frame[6] = reinterpret_cast<void*>(&serve);
  stack_pointer_ = frame;
#else
  getcontext(&registers_);
  registers_.uc_stack.ss_sp = stack;
  registers_.uc_stack.ss_size = stack_bytes_;
  registers_.uc_link = nullptr;
  makecontext(&registers_, &serve, 0);
#endif
}

Fiber::~Fiber() {
  if (mapping_ != nullptr) munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::serve() {
  Fiber& self = *entered;
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &left->stack_, &left->stack_bytes_);
  }
  for (;;) self.job_(self);
}

void Fiber::switch_to(Fiber& next) {
  left = this;
  entered = &next;
  void* saved = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&saved, next.stack_, next.stack_bytes_);
  }
#ifdef TL_OWN_CONTEXT_SWITCH
  trunkline_switch_stack(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&registers_, &next.registers_);
#endif
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(saved, &left->stack_, &left->stack_bytes_);
  }
}

}  // namespace trunkline::cuda_model
