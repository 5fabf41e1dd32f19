#include "cpu/threads.h"

#include <pthread.h>

#include <memory>

namespace trunkline::cpu {
namespace {

std::atomic<int> chosen_limit = 0;
std::atomic<int> forks = 0;

// In a forked child, libgomp waits forever for the parent's pool. The handler is set at load time,
// since it may be another library that starts the pool.
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

int thread_limit() {
  if (forks > 0) return 1;
  const int chosen = chosen_limit;  // once, since another thread may be setting it
  const int wanted = chosen > 0 ? chosen : omp_get_max_threads();
  return wanted < omp_get_thread_limit() ? wanted : omp_get_thread_limit();
}

ForkSafeMutex::ForkSafeMutex() : forks_(forks.load()) {}

void ForkSafeMutex::lock() {
  if (forks_ != forks && forks_.exchange(forks) != forks) std::construct_at(&mutex_);
  mutex_.lock();
}

void set_thread_limit(int threads) { chosen_limit = threads; }

}  // namespace trunkline::cpu
