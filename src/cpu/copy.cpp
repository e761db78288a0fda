// The strided copy, for the few layouts that no kernel reads in place.
#include <cstring>

#include "core/backend.h"
#include "cpu/parallel.h"

namespace nybble::cpu {
namespace {

template <class T>
void copy_run(const std::byte* from, Index stride, Index count, std::byte* to) {
  if (stride == 1) {
    std::memcpy(to, from, count * sizeof(T));
    return;
  }
  for (Index i = 0; i < count; ++i) {
    std::memcpy(to + i * sizeof(T), from + i * stride * static_cast<Index>(sizeof(T)), sizeof(T));
  }
}

}  // namespace

void transfer(const Context& ctx, const TensorView& from, const TensorView& to) { copy(ctx, from, to); }

void copy(const Context& ctx, const TensorView& x, const TensorView& out) {
  if (x.count() == 0) {
    return;
  }
  const int rank = x.shape.rank();
  const Index size = size_of(x.dtype);
  const Index cols = rank == 0 ? 1 : x.shape[-1];
  const Index stride = rank == 0 ? 1 : x.strides[-1];
  auto* run = size == 4 ? copy_run<std::uint32_t> : (size == 2 ? copy_run<std::uint16_t> : copy_run<std::uint8_t>);
  parallel_for(threads_for(ctx, static_cast<double>(x.count())), x.shape.count(1), [&](Index row, int) {
    Index offset = 0;
    Index rest = row;
    for (int i = rank - 2; i >= 0; --i) {
      offset += rest % x.shape[i] * x.strides[i];
      rest /= x.shape[i];
    }
    run(x.as<std::byte>() + offset * size, stride, cols, out.as<std::byte>() + row * cols * size);
  });
}

}  // namespace nybble::cpu
