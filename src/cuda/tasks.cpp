#include "core/tasks.h"

namespace nybble::cuda {

void run_tasks(const Context& ctx, std::span<const std::int64_t> elements, const Task& task) {
  for (std::size_t i = 0; i < elements.size(); ++i) {
    task(ctx, i);
  }
}

}  // namespace nybble::cuda
