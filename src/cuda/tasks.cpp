#include "core/tasks.h"

namespace nybble::cuda {

void run_tasks(const Context& ctx, std::span<const double> multiply_adds, const Task& task) {
  task(ctx, 0, multiply_adds.size());
}

void warm(const Context& /*ctx*/, const TensorView& /*x*/) {}

}  // namespace nybble::cuda
