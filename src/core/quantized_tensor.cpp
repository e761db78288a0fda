#include "nybble/quantized_tensor.h"

#include "core/matrix.h"
#include "core/packed_layout.h"
#include "nybble/names.h"

namespace nybble {
namespace {

constexpr Index kPartAlignment = 16;  // cuBLAS wants this of every scale pointer

DType scale_dtype(const Scheme& scheme) { return scheme.scale_format ? DType::kUInt8 : DType::kFloat32; }

void check_part(const char* name, const Tensor& part, DType dtype, const Shape& shape, Device device) {
  if (part.dtype != dtype) {
    throw TypeError("from_parts: ", name, " is ", part.dtype, ", expected ", dtype);
  }
  if (part.shape != shape) {
    throw ShapeError("from_parts: ", name, " has shape ", part.shape, ", expected ", shape);
  }
  if (!part.is_contiguous()) {
    throw ValueError("from_parts: ", name, " has strides ", part.strides, ", expected a contiguous tensor");
  }
  if (part.device != device) {
    throw ValueError("from_parts: ", name, " is on ", part.device, ", expected ", device, " like data");
  }
}

// The parts of a tensor in one buffer, before there is memory for them.
struct BufferPlan {
  QuantizedTensor tensor;
  Index scales_offset = 0;
  Index global_offset = 0;
  Index nbytes = 0;

  BufferPlan(const Scheme& scheme, const Shape& shape, Axis axis, DType dtype, Layout layout)
      : tensor{.scheme = scheme, .shape = shape, .dtype = dtype, .axis = axis, .layout = layout} {
    QuantizedShapes shapes = shapes_of(scheme, shape, axis);
    if (layout == Layout::kPacked) {
      if (shape.rank() != 2) {
        throw ShapeError("a packed tensor has shape ", shape, ", expected a matrix");
      }
      const PackedLayout packed(scheme, shapes.lines, shapes.padded[axis == Axis::kRow ? 1 : 0]);
      shapes.data = {packed.stored_lines, packed.pitch};
      shapes.scales = {packed.scale_lines * packed.scale_blocks};
    }
    tensor.data = {TensorView(nullptr, DType::kUInt8, shapes.data), nullptr};
    tensor.scales = {TensorView(nullptr, scale_dtype(scheme), shapes.scales), nullptr};
    scales_offset = round_up(tensor.data.nbytes(), kPartAlignment);
    nbytes = scales_offset + tensor.scales.nbytes();
    if (scheme.global_scope != GlobalScope::kNone) {
      const Shape count = scheme.global_scope == GlobalScope::kRow ? Shape{shapes.lines} : Shape{};
      const GlobalForm form = scheme.rule == ScaleRule::kNvfp4 ? GlobalForm::kAmax : GlobalForm::kMultiplier;
      tensor.global = {{TensorView(nullptr, DType::kFloat32, count), nullptr}, form};
      global_offset = round_up(nbytes, kPartAlignment);
      nbytes = global_offset + tensor.global->values.nbytes();
    }
  }

  QuantizedTensor place(const Tensor& buffer) && {
    const auto place_part = [&](Tensor& part, Index offset) {
      part.data = buffer.as<std::byte>() + offset;
      part.device = buffer.device;
      part.owner = buffer.owner;
    };
    place_part(tensor.data, 0);
    place_part(tensor.scales, scales_offset);
    if (tensor.global) {
      place_part(tensor.global->values, global_offset);
    }
    return std::move(tensor);
  }
};

}  // namespace

QuantizedTensor QuantizedTensor::from_parts(Tensor data, Tensor scales, const Scheme& scheme, const Shape& shape,
                                            std::optional<GlobalScale> global, Axis axis, DType dtype) {
  scheme.validate();
  if (dtype == DType::kUInt8) {
    throw TypeError("from_parts: dtype is uint8, expected float32, bfloat16 or float16");
  }
  const QuantizedShapes shapes = shapes_of(scheme, TensorView(nullptr, dtype, shape).shape, axis);
  check_part("data", data, DType::kUInt8, shapes.data, data.device);
  check_part("scales", scales, scale_dtype(scheme), shapes.scales, data.device);
  if (global.has_value() != (scheme.global_scope != GlobalScope::kNone)) {
    throw ValueError("from_parts: global_scale is ", global ? "given" : "missing",
                     ", but the scheme's global_scope is '", name_of(scheme.global_scope), "'");
  }
  if (global) {
    check_part("global_scale", global->values, DType::kFloat32, global->values.shape, data.device);
    const Index count = global->values.count();
    if (count != shapes.lines && (count == 0 || shapes.lines % count != 0)) {
      throw ShapeError("from_parts: global_scale has ", count, " values, expected a number that divides the ",
                       shapes.lines, " lines");
    }
  }
  return {scheme, shape, dtype, axis, Layout::kPlain, std::move(data), std::move(scales), std::move(global)};
}

QuantizedTensor QuantizedTensor::empty(const Context& ctx, const Scheme& scheme, const Shape& shape, Axis axis,
                                       DType dtype, Layout layout) {
  BufferPlan plan(scheme, shape, axis, dtype, layout);
  const Tensor buffer = ctx.empty({plan.nbytes}, DType::kUInt8);
  return std::move(plan).place(buffer);
}

Tensor QuantizedTensor::buffer() const {
  const BufferPlan plan(scheme, shape, axis, dtype, layout);
  const auto* start = data.as<const std::byte>();
  if (scales.data != start + plan.scales_offset || (global && global->values.data != start + plan.global_offset)) {
    throw ValueError("buffer: the parts of this tensor are not in one buffer");
  }
  return {TensorView(start, DType::kUInt8, {plan.nbytes}, device()), data.owner};
}

QuantizedTensor QuantizedTensor::from_buffer(const Tensor& buffer, const Scheme& scheme, const Shape& shape, Axis axis,
                                             DType dtype, Layout layout) {
  BufferPlan plan(scheme, shape, axis, dtype, layout);
  check_part("buffer", buffer, DType::kUInt8, {plan.nbytes}, buffer.device);
  return std::move(plan).place(buffer);
}

std::int64_t QuantizedTensor::nbytes() const {
  return data.nbytes() + scales.nbytes() + (global ? global->values.nbytes() : 0);
}

}  // namespace nybble
