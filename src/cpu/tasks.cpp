#include "core/tasks.h"

#include <mutex>
#include <numeric>
#include <vector>

#include "cpu/parallel.h"

namespace nybble::cpu {

// A task that stays on one thread keeps its data in that core's cache from pass to pass, and waits at no barrier.
void run_tasks(const Context& ctx, std::span<const std::int64_t> elements, const Task& task) {
  constexpr double kCyclesPerElement = 0.3;
  const Index total = std::reduce(elements.begin(), elements.end());
  // A caller's allocator need not be safe for threads.
  const int threads = ctx.allocator == nullptr ? threads_for(ctx, kCyclesPerElement * static_cast<double>(total)) : 1;

  std::vector<std::size_t> small;
  for (std::size_t i = 0; i < elements.size(); ++i) {
    if (threads > 1 && elements[i] * 4 * threads <= total) {
      small.push_back(i);
    } else {
      task(ctx, i);
    }
  }
  std::ranges::sort(small, std::greater(), [&](std::size_t i) { return elements[i]; });

  Context alone = ctx;
  alone.threads = 1;
  std::mutex mutex;
  std::exception_ptr failure;
  parallel_for(threads, std::ssize(small), [&](Index i, int /*thread*/) {
    try {
      task(alone, small[i]);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      failure = std::current_exception();
    }
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace nybble::cpu
