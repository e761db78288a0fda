#include "nybble/transfer.h"

#include "ops/common.h"

namespace nybble {
namespace {

Tensor move(const char* op, const Context& ctx, const Context& from, const Context& to, const TensorView& x) {
  check_device(op, "x", x.device, from);
  Tensor out = to.empty(x.shape, x.dtype);
  backend::transfer(ctx, x.is_contiguous() ? Tensor{x, nullptr} : contiguous_copy(from, x), out);
  return out;
}

}  // namespace

Tensor to_device(const Context& ctx, const TensorView& x) { return move("to_device", ctx, {}, ctx, x); }

Tensor to_host(const Context& ctx, const TensorView& x) { return move("to_host", ctx, ctx, {}, x); }

}  // namespace nybble
