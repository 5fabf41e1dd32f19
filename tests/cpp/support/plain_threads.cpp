// Replaces libgomp's parallel region, whose start and end ThreadSanitizer cannot see, by new
// threads. They have no barrier, which the backward pass does without.
#include <thread>
#include <vector>

namespace {

thread_local int own_number = 0;

}  // namespace

extern "C" int omp_get_thread_num() { return own_number; }

extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned count, unsigned /*flags*/) {
  std::vector<std::jthread> threads(count);
  for (unsigned number = 0; number < count; ++number) {
    threads[number] = std::jthread([=] {
      own_number = static_cast<int>(number);
      body(data);
    });
  }
}
