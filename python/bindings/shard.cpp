// The steps of a linear layer whose operands are shards. Each quantized matrix crosses as its one buffer.
#include "nybble/shard.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "nybble/recipe.h"
#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;
using Sizes = std::vector<std::int64_t>;

QuantizedTensor held_in(const Array& buffer, const Scheme& scheme, const Shape& shape, bool columnwise, Layout layout) {
  return QuantizedTensor::from_buffer(buffer.borrowed(), scheme, shape, columnwise ? Axis::kColumn : Axis::kRow,
                                      DType::kFloat32, layout);
}

OutputRequest shard_request(nb::handle request_object, bool for_gemm) {
  OutputRequest request = request_from(request_object);
  request.quantize.for_gemm = for_gemm;
  return request;
}

nb::tuple measure(nb::handle object, nb::handle request_object, bool for_gemm) {
  const Array x("linear", "operand", object);
  const OutputRequest request = shard_request(request_object, for_gemm);
  Call call(x);
  const WideAmaxes amaxes = call.run([&](const Context& ctx) { return wide_amaxes(ctx, x.view(), request); });
  return nb::make_tuple(call.wrap(amaxes.rowwise), call.wrap(amaxes.columnwise));
}

/// Each `stream` has random bits of its own. Unless it `is_shared`, the operand has its own amaxes.
nb::tuple cast(nb::handle object, nb::handle request_object, bool for_gemm, std::uint64_t stream, bool is_shared,
               nb::handle rowwise_amaxes, nb::handle columnwise_amaxes) {
  const Array x("linear", "operand", object);
  OutputRequest request = shard_request(request_object, for_gemm);
  request.quantize.seed += stream * 0x9E3779B97F4A7C15ULL;
  const auto borrowed = [](nb::handle amax) {
    return amax.is_none() ? std::nullopt : std::optional(Array("linear", "amaxes", amax).borrowed());
  };
  const WideAmaxes amaxes{borrowed(rowwise_amaxes), borrowed(columnwise_amaxes)};
  Call call(x);
  const Outputs outputs = call.run([&](const Context& ctx) {
    return is_shared ? quantize_shard(ctx, x.view(), request, amaxes) : make_outputs(ctx, x.view(), request);
  });
  const auto buffer = [&](const std::optional<QuantizedTensor>& q) { return q ? call.wrap(q->buffer()) : nb::none(); };
  return nb::make_tuple(buffer(outputs.rowwise), buffer(outputs.columnwise), call.wrap(outputs.row_sum));
}

/// The offset and the size in bytes of a plain buffer's codes, scales and any global scale.
std::vector<std::pair<std::int64_t, std::int64_t>> spans(const Scheme& scheme, const Sizes& shape, bool columnwise) {
  const QuantizedTensor q =
      QuantizedTensor::empty({}, scheme, Shape(shape), columnwise ? Axis::kColumn : Axis::kRow, DType::kFloat32);
  const auto span = [&](const Tensor& part) {
    return std::pair<std::int64_t, std::int64_t>(part.as<std::byte>() - q.data.as<std::byte>(), part.nbytes());
  };
  std::vector result{span(q.data), span(q.scales)};
  if (q.global) {
    result.push_back(span(q.global->values));
  }
  return result;
}

nb::object packed(nb::handle object, const Scheme& scheme, const Sizes& shape, bool columnwise) {
  const Array buffer("linear", "buffer", object);
  const QuantizedTensor plain = held_in(buffer, scheme, Shape(shape), columnwise, Layout::kPlain);
  Call call(buffer);
  const QuantizedTensor q = call.run([&](const Context& ctx) { return to_gemm_layout(ctx, plain); });
  return q.data.owner ? call.wrap(q.buffer()) : nb::borrow(object);
}

/// The output, or with `backward` the input's gradient, in `out_shape`.
nb::object multiply(const Recipe& recipe, nb::handle a_object, nb::handle w_object, const Sizes& weight_shape,
                    bool backward, nb::handle bias_object, const Sizes& out_shape, OptionalName out_dtype) {
  const Array a_buffer("linear", "buffer", a_object);
  const Array w_buffer("linear", "buffer", w_object);
  const OptionalArray bias("linear", "bias", bias_object);
  const GemmOptions options{bias.view(), parse_optional<DType>("out_dtype", out_dtype), recipe.narrow_cores};
  return Call(a_buffer).result_of([&](const Context& ctx) {
    const Shape shape(out_shape);
    const QuantizedTensor a = held_in(a_buffer, (backward ? recipe.gradient : recipe.input).rowwise,
                                      {shape.count(1), weight_shape.at(backward ? 0 : 1)}, false, gemm_layout(ctx));
    const QuantizedTensor w = held_in(w_buffer, backward ? recipe.weight.columnwise : recipe.weight.rowwise,
                                      Shape(weight_shape), backward, gemm_layout(ctx));
    const Tensor out = linear(ctx, a, backward ? Operand(w).transposed() : Operand(w), options);
    if (out.count() != shape.count()) {
      throw ShapeError("linear: out_shape is ", shape, ", expected the elements of ", out.shape);
    }
    return Tensor{TensorView(out.data, out.dtype, shape, out.device), out.owner};
  });
}

void bind(nb::module_& module) {
  module.def("wide_amaxes", measure);
  module.def("quantize_shard", cast, "x"_a, "request"_a, "for_gemm"_a, "stream"_a, "is_shared"_a,
             "rowwise_amaxes"_a.none(), "columnwise_amaxes"_a.none());
  module.def("buffer_spans", spans);
  module.def("buffer_for_gemm", packed);
  module.def("multiply_buffers", multiply, "recipe"_a, "a"_a, "w"_a, "weight_shape"_a, "backward"_a, "bias"_a.none(),
             "out_shape"_a, "out_dtype"_a.none());
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
