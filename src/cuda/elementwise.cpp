// The operations that are off a training step's path: bare casts, copies and transposition.
#include "core/backend.h"
#include "cuda/driver.h"
#include "cuda/queue.h"
#include "cuda/views.h"

namespace nybble::cuda {
namespace {

using Config = ElementwiseConfig;
static_assert(Config::kMaxRank == Shape::kMaxRank);

Config::Arguments arguments_of(const TensorView& x, const TensorView& out) {
  Config::Arguments arguments{.x = x.data, .out = out.data, .count = out.count(), .rank = 1, .strides = {1}};
  if (!x.is_contiguous()) {
    arguments.rank = x.shape.rank();
    std::ranges::copy(x.shape, arguments.sizes);
    std::ranges::copy(x.strides, arguments.strides);
  }
  return arguments;
}

/// Waits for the stream if the cast can fail, which only a format without room for some values does.
bool cast(const Context& ctx, const Config& config, const TensorView& x, const TensorView& out, bool can_fail) {
  const Queue queue(ctx);
  Config::Arguments arguments = arguments_of(x, out);
  if (!can_fail) {
    queue.launch_threads(config, out.count(), arguments);
    return true;
  }
  const Tensor flag = ctx.empty({}, DType::kFloat32);
  queue.zero(flag);
  arguments.failed = flag.as<u32>();
  queue.launch_threads(config, out.count(), arguments);
  u32 failed = 0;
  queue.read_back(&failed, flag.data, sizeof(failed));
  return failed == 0;
}

}  // namespace

void transfer(const Context& ctx, const TensorView& from, const TensorView& to) {
  const Queue queue(ctx);
  if (from.count() != 0 && to.device.type == Device::Type::kCpu) {
    queue.read_back(to.data, from.data, from.nbytes());
  } else if (from.count() != 0) {
    NYBBLE_CU(cuMemcpyHtoDAsync, to.data, from.data, from.nbytes(), ctx.stream);
    NYBBLE_CU(cuStreamSynchronize, ctx.stream);
  }
}

void copy(const Context& ctx, const TensorView& x, const TensorView& out) {
  Queue(ctx).launch_threads(Config{Config::kCopy, static_cast<int>(x.dtype)}, out.count(), arguments_of(x, out));
}

bool encode(const Context& ctx, const TensorView& x, Format format, const EncodeOptions& options,
            const TensorView& out) {
  const Config config{Config::kEncode, static_cast<int>(x.dtype), static_cast<int>(format), options.saturate ? 1 : 0,
                      static_cast<int>(options.exponent_rounding)};
  return cast(ctx, config, x, out, !numerics::spec(format).has_nan());
}

bool decode(const Context& ctx, const TensorView& codes, Format format, const TensorView& out) {
  return cast(ctx, {Config::kDecode, kCodes, static_cast<int>(format)}, codes, out, numerics::spec(format).bits() < 8);
}

void global_multiplier(const Context& ctx, const GlobalScale& global, float range, const TensorView& out) {
  Config::Arguments arguments = arguments_of(global.values, out);
  arguments.range = range;
  Queue(ctx).launch_threads(Config{.operation = Config::kGlobalMultiplier, .variant = static_cast<int>(global.form)},
                            out.count(), arguments);
}

void transpose_codes(const Context& ctx, const QuantizedTensor& q, const QuantizedTensor& out) {
  if (q.scheme.format != Format::kE2M1) {
    copy(ctx, q.data.transposed(), out.data);
    return;
  }
  const Shape& shape = out.data.shape;
  Queue(ctx).launch_threads(Config{Config::kTransposeNibbles, kCodes}, out.data.count(),
                            {.x = q.data.data,
                             .out = out.data.data,
                             .count = out.data.count(),
                             .sizes = {shape.count(2), shape[-2], shape[-1]},
                             .strides = {q.data.shape[-1]},
                             .source_rows = q.data.shape[-2]});
}

}  // namespace nybble::cuda
