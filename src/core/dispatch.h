// How an operation reaches the back end of its device.
#pragma once

#include "nybble/context.h"

namespace nybble {

template <class Result, class... Arguments>
struct BackendFunction {
  Result (*on_cpu)(const Context&, Arguments...);
  Result (*on_cuda)(const Context&, Arguments...);

  Result operator()(const Context& ctx, Arguments... arguments) const {
    if (ctx.threads < 0) {
      throw ValueError("context: threads is ", ctx.threads, ", expected 0 or more");
    }
    return (ctx.device.type == Device::Type::kCpu ? on_cpu : on_cuda)(ctx, arguments...);
  }
};

template <class Result, class... Arguments>
BackendFunction(Result (*)(const Context&, Arguments...), Result (*)(const Context&, Arguments...))
    -> BackendFunction<Result, Arguments...>;

}  // namespace nybble

/// Declares `cpu::name` and `cuda::name`, which take a context first, and `backend::name`, which picks one of them.
#define NYBBLE_BACKEND_FUNCTION(Result, name, ...)                \
  namespace cpu {                                                 \
  Result name(const Context& ctx, __VA_ARGS__);                   \
  }                                                               \
  namespace cuda {                                                \
  Result name(const Context& ctx, __VA_ARGS__);                   \
  }                                                               \
  namespace backend {                                             \
  inline constexpr BackendFunction name{&cpu::name, &cuda::name}; \
  }                                                               \
  static_assert(true, "takes a semicolon")
