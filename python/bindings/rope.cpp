#include "nybble/rope.h"

#include "bindings.h"

namespace nybble::python {
namespace {

/// Positions cross as the bytes of a contiguous int32 tensor.
std::span<const std::int32_t> positions_of(const TensorView& bytes, Device device) {
  if (bytes.device != device) {
    throw ValueError("rope: positions is on device ", bytes.device, ", expected ", device);
  }
  if (bytes.dtype != DType::kUInt8 || !bytes.is_contiguous()) {
    throw TypeError("rope: positions is ", bytes.dtype, " with strides ", bytes.strides, ", expected contiguous bytes");
  }
  return {bytes.as<std::int32_t>(), bytes.count() / sizeof(std::int32_t)};
}

nb::object call_rope(nb::handle x_object, nb::handle angles_object, nb::handle positions_object, bool sequence_first,
                     bool interleaved, bool backward, nb::handle out_object) {
  const Array x("rope", "x", x_object);
  const Array angles("rope", "angles", angles_object);
  const OptionalArray positions("rope", "positions", positions_object);
  RopeOptions options{sequence_first, interleaved, backward};
  if (const std::optional<TensorView> bytes = positions.view()) {
    options.positions = positions_of(*bytes, x.view().device);
  }
  if (out_object.is_none()) {
    return Call(x).result_of([&](const Context& ctx) { return rope(ctx, x.view(), angles.view(), options); });
  }
  const Array out("rope", "out", out_object);
  Call(x).run([&](const Context& ctx) { rope(ctx, x.view(), angles.view(), options, out.view()); });
  return nb::borrow(out_object);
}

void bind(nb::module_& module) {
  using namespace nb::literals;
  module.def("rope", &call_rope, "x"_a, "angles"_a, "positions"_a.none(), "sequence_first"_a, "interleaved"_a,
             "backward"_a, "out"_a.none());
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
