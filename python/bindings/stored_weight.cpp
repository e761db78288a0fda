// A stored weight crosses as the one buffer of its plain row-wise copy.
#include "nybble/stored_weight.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "nybble/quantize.h"

namespace nybble::python {
namespace {

using Sizes = std::vector<std::int64_t>;

QuantizedTensor stored_in(const Array& codes, const Scheme& scheme, const Shape& shape) {
  return QuantizedTensor::from_buffer(codes.borrowed(), scheme, shape, Axis::kRow, DType::kFloat32);
}

/// For a tensor of which only the sizes are read.
class NoMemory final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t /*size*/, std::size_t /*alignment*/) override { return this; }
  void do_deallocate(void* /*data*/, std::size_t /*size*/, std::size_t /*alignment*/) override {}
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

void bind(nb::module_& module) {
  module.def("stored_nbytes", [](const Scheme& scheme, const Sizes& shape) {
    NoMemory none;
    return QuantizedTensor::empty({.allocator = &none}, scheme, Shape(shape), Axis::kRow, DType::kFloat32)
        .buffer()
        .count();
  });
  module.def("store_values", [](nb::handle codes_object, const Scheme& scheme, nb::handle values_object) {
    const Array codes("quantize_", "codes", codes_object);
    const Array values("quantize_", "values", values_object);
    const QuantizedTensor stored = stored_in(codes, scheme, values.view().shape);
    Call(codes).run([&](const Context& ctx) { quantize_into(ctx, values.view(), stored); });
  });
  module.def("stored_values",
             [](nb::handle codes_object, const Scheme& scheme, const Sizes& shape, std::string_view dtype_name) {
               const Array codes("dequantize", "codes", codes_object);
               const QuantizedTensor stored = stored_in(codes, scheme, Shape(shape));
               const auto dtype = parse<DType>("dtype", dtype_name);
               return Call(codes).result_of([&](const Context& ctx) { return dequantize(ctx, stored, dtype); });
             });
  module.def("stored_gemm_copy", [](nb::handle codes_object, const Scheme& stored_scheme, const Sizes& shape,
                                    const Scheme& scheme, bool columnwise) {
    const Array codes("linear", "codes", codes_object);
    const QuantizedTensor stored = stored_in(codes, stored_scheme, Shape(shape));
    Call call(codes);
    const QuantizedTensor copy = call.run(
        [&](const Context& ctx) { return gemm_copy(ctx, stored, scheme, columnwise ? Axis::kColumn : Axis::kRow); });
    return copy.data.owner ? call.wrap(copy.buffer()) : nb::borrow(codes_object);
  });
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
