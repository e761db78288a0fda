#include "core/permutation.h"

#include "cuda/kernels/training_arguments.h"
#include "cuda/queue.h"
#include "cuda/views.h"

namespace nybble::cuda {
namespace {

using Config = PermuteConfig;
static_assert(sizeof(RowLink) == sizeof(Link));

Config::Arguments arguments_of(const RowExchange& job) {
  return {view_of(job.tokens),
          view_of(job.rows),
          std::bit_cast<const RowLink*>(job.routes.links),
          job.routes.slots,
          job.weights,
          view_of(job.dot_with),
          job.dots};
}

Index run_count(const Matrix& x) { return x.rows * ceil_div(x.cols, kRun); }

}  // namespace

void spread_rows(const Context& ctx, const RowExchange& exchange) {
  const Queue queue(ctx);
  const int dtype = static_cast<int>(exchange.tokens.dtype);
  const Tensor reached = ctx.empty({exchange.rows.rows}, DType::kUInt8);
  queue.zero(reached);
  Config::Arguments arguments = arguments_of(exchange);
  arguments.reached = reached.as<u8>();
  if (exchange.dots != nullptr) {
    queue.zero({exchange.dots, DType::kFloat32, {exchange.routes.tokens, exchange.routes.slots}, ctx.device});
    queue.launch_threads(Config{Config::kSpreadWithDots, dtype}, exchange.tokens.rows * Config::kLanes, arguments);
  } else {
    queue.launch_threads(Config{Config::kSpread, dtype}, run_count(exchange.tokens), arguments);
  }
  queue.launch_threads(Config{Config::kClear, dtype}, exchange.rows.rows * Config::kLanes, arguments);
}

void combine_rows(const Context& ctx, const RowExchange& exchange) {
  Queue(ctx).launch_threads(Config{Config::kCombine, static_cast<int>(exchange.tokens.dtype)},
                            run_count(exchange.tokens), arguments_of(exchange));
}

}  // namespace nybble::cuda
