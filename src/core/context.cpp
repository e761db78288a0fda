#include "nybble/context.h"

namespace nybble {

Tensor Context::empty(const Shape& shape, DType dtype) const {
  constexpr std::size_t kAlignment = 64;
  Tensor tensor{TensorView(nullptr, dtype, shape, device), nullptr};
  if (allocator == nullptr && device.type != Device::Type::kCpu) {
    throw ValueError("a context on ", device, " needs an allocator");
  }
  std::pmr::memory_resource* source = allocator != nullptr ? allocator : default_allocator();
  const auto bytes = static_cast<std::size_t>(std::max<std::int64_t>(tensor.nbytes(), 1));
  tensor.data = source->allocate(bytes, kAlignment);
  tensor.owner.reset(tensor.data, [source, bytes](void* data) { source->deallocate(data, bytes, kAlignment); });
  return tensor;
}

}  // namespace nybble
