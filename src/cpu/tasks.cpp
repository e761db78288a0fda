#include "core/tasks.h"

#include <numeric>
#include <vector>

#include "cpu/interruption.h"
#include "cpu/parallel.h"

namespace nybble::cpu {

// One piece at a time, so that what one operation writes is still in cache for the next. Threads share a large piece,
// and take small ones whole, the largest first.
void run_tasks(const Context& ctx, std::span<const double> multiply_adds, const Task& task) {
  constexpr double kMultiplyAddsPerCycle = 64;
  const double total = std::reduce(multiply_adds.begin(), multiply_adds.end());
  // A caller's allocator need not be safe for threads.
  const int threads = ctx.allocator == nullptr ? threads_for(ctx, total / kMultiplyAddsPerCycle) : 1;

  Interruption interruption(total / kMultiplyAddsPerCycle);
  std::vector<std::size_t> small;
  for (std::size_t i = 0; i < multiply_adds.size() && !interruption.is_requested(); ++i) {
    if (threads > 1 && multiply_adds[i] * 4 * threads <= total) {
      small.push_back(i);
    } else {
      task(ctx, i, i + 1);
    }
  }
  std::ranges::sort(small, std::greater(), [&](std::size_t i) { return multiply_adds[i]; });

  Context alone = ctx;
  alone.threads = 1;
  parallel_for(threads, std::ssize(small), [&](Index i, int /*thread*/) {
    try {
      if (!interruption.is_requested()) {
        task(alone, small[i], small[i] + 1);
      }
    } catch (...) {
      interruption.request();
    }
  });
  interruption.rethrow();
}

// Reading in order streams at the memory's full speed, whereas packing a matrix waits for each short row.
void warm(const Context& ctx, const TensorView& x) {
  constexpr Index kFitsCache = 8 << 20;
  if (ctx.threads == 1 && x.nbytes() <= kFitsCache) {
    for (Index byte = 0, end = x.nbytes(); byte < end; byte += 64) {
      __builtin_prefetch(x.as<std::byte>() + byte, 0, 2);
    }
  }
}

}  // namespace nybble::cpu
