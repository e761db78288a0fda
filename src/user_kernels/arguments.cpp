#include "user_kernels/arguments.h"

#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/matrix.h"
#include "nybble/kernel/views.h"
#include "nybble/names.h"

namespace nybble::jit {
namespace {

using Kind = Parameter::Kind;

bool is_integer(Element element) { return Element::kInt8 <= element && element <= Element::kUInt64; }
bool is_narrow(Element element) { return element >= Element::kE4M3; }

Format format_of(Element narrow) {
  return static_cast<Format>(static_cast<int>(narrow) - static_cast<int>(Element::kE4M3));
}

std::string name_of(Element element) {
  static constexpr const char* kNames[] = {"any type", "bool",  "int8",   "uint8",   "int16",    "uint16",  "int32",
                                           "uint32",   "int64", "uint64", "float16", "bfloat16", "float32", "float64"};
  return std::string(is_narrow(element) ? nybble::name_of(format_of(element)) : kNames[static_cast<int>(element)]);
}

/// Codes and bytes stand for each other.
bool fits(Element given, Element wanted) {
  return given == wanted || wanted == Element::kOther || (is_narrow(wanted) && given == Element::kUInt8) ||
         (is_narrow(given) && wanted == Element::kUInt8) ||
         (given == Element::kInt8 && wanted == element_of(Format::kInt8));
}

std::string expectation(const Parameter& parameter) {
  const std::string element = name_of(parameter.element);
  if (parameter.kind != Kind::kValue) {
    return parameter.kind == Kind::kQuantized ? "a QuantizedTensor" : "an array of " + element;
  }
  return parameter.element == Element::kOther ? "the " + std::to_string(parameter.bytes) + " bytes of a struct"
                                              : "a scalar for " + element;
}

bool is_contiguous(const ArrayView& array) {
  std::int64_t stride = 1;
  for (int axis = array.shape.rank() - 1; axis >= 0; stride *= array.shape[axis--]) {
    if (array.shape[axis] != 1 && array.strides[axis] != stride) {
      return array.shape.count() == 0;
    }
  }
  return true;
}

numerics::u32 narrow_code(Format format, float x) {
#define NYBBLE_CODE(Name, ...) Name(x).bits,
  return std::array{NYBBLE_FORMATS(NYBBLE_CODE)}[static_cast<std::size_t>(format)];
#undef NYBBLE_CODE
}

/// Writes one parameter. Integers are little-endian, so their first bytes are their narrower forms.
struct Packer {
  const std::string& kernel;
  std::size_t position;
  Device device;
  const Parameter& parameter;
  void* out;

  void operator()(std::nullptr_t) const {
    require(parameter.kind == Kind::kPointer, "None");
    put(nullptr);
  }

  void operator()(bool flag) const {
    require(parameter.kind == Kind::kValue && (parameter.element == Element::kBool || is_integer(parameter.element)),
            "a bool");
    put(std::uint64_t{flag});
  }

  void operator()(std::integral auto number) const {
    require(parameter.kind == Kind::kValue && parameter.element > Element::kBool, "an integer");
    if (!is_integer(parameter.element)) {
      (*this)(static_cast<double>(number));
      return;
    }
    const bool is_signed = parameter.element == integer_element(parameter.bytes, true);
    const std::uint64_t most = UINT64_MAX >> (64 - 8 * parameter.bytes + (is_signed ? 1 : 0));
    const std::int64_t least = is_signed ? -static_cast<std::int64_t>(most) - 1 : 0;
    if (std::cmp_less(number, least) || std::cmp_greater(number, most)) {
      refuse<ValueError>("is ", number, ", expected ", name_of(parameter.element), ", from ", least, " to ", most);
    }
    put(number);
  }

  void operator()(double number) const {
    const Element element = parameter.element;
    require(parameter.kind == Kind::kValue && element >= Element::kFloat16, "a float");
    if (element == Element::kFloat64) {
      put(number);
    } else if (element == Element::kFloat32) {
      put(static_cast<float>(number));
    } else if (!is_narrow(element)) {
      put(element == Element::kFloat16 ? f16(number).bits : bf16(number).bits);
    } else if (!numerics::spec(format_of(element)).has_nan() && !std::isfinite(number)) {
      refuse<ValueError>("is ", number, ", expected a finite number for ", name_of(element));
    } else {
      put(narrow_code(format_of(element), numerics::round_to_odd(number)));
    }
  }

  void operator()(std::span<const std::byte> bytes) const {
    if (parameter.kind != Kind::kValue || parameter.element != Element::kOther || bytes.size() != parameter.bytes) {
      refuse<TypeError>("is ", bytes.size(), " bytes, expected ", expectation(parameter));
    }
    std::memcpy(out, bytes.data(), bytes.size());
  }

  void operator()(const ArrayView& array) const {
    if ((parameter.kind != Kind::kPointer && parameter.kind != Kind::kView) ||
        !fits(array.element, parameter.element)) {
      refuse<TypeError>("is an array of ",
                        array.element == Element::kOther ? "an unknown type" : name_of(array.element), ", expected ",
                        expectation(parameter));
    }
    if (parameter.kind == Kind::kView && parameter.element == Element::kOther) {
      refuse<TypeError>("goes to a View of structs, expected a View of numbers or a pointer");
    }
    check_device(array.device);
    if (!array.is_writable && parameter.is_const == 0) {
      refuse<ValueError>("is read-only, expected a writable array, since the parameter's elements are not const");
    }
    if (reinterpret_cast<std::uintptr_t>(array.data) % parameter.alignment != 0) {
      refuse<ValueError>("is misaligned, expected an address that is a multiple of ", parameter.alignment);
    }
    if (parameter.kind == Kind::kPointer && !is_contiguous(array)) {
      refuse<ShapeError>("has shape ", array.shape, " and strides ", array.strides,
                         ", expected a contiguous array for a pointer. A nybble::View takes any strides");
    }
    put(array.data);
    if (parameter.kind == Kind::kView) {
      put_extents(array);
    }
  }

  void operator()(const QuantizedTensor* q) const {
    require(parameter.kind == Kind::kQuantized, "a QuantizedTensor");
    check_device(q->data.device);
    check_device(q->scales.device);
    check_device(q->global ? q->global->values.device : device);
    if (q->scheme.hadamard || q->layout != Layout::kPlain) {
      refuse<ValueError>("has a Hadamard transform or a packed layout, expected elements that can be read one by one");
    }
    const Index parts = std::max<Index>(part_count(*q), 1);
    const QuantizedMatrix m = matrix_of(*q, 0, parts);
    put(QuantizedView{.data = m.codes,
                      .scales = m.scales,
                      .globals = m.globals,
                      .shape = {m.rows * parts, m.cols},
                      .row_bytes = m.row_bytes,
                      .matrix_rows = m.rows,
                      .matrix_scale_rows = q->scheme.block == Block::tensor() ? 0 : m.scale_rows,
                      .scale_columns = m.scale_cols,
                      .lines_per_global = m.one_global ? INT64_MAX : m.lines_per_global,
                      .row_shift = m.row_shift,
                      .column_shift = m.col_shift,
                      .global_range = q->global ? q->scheme.two_level_rule().range() : 0,
                      .format = q->scheme.format,
                      .scale_format = q->scheme.scale_format.value_or(Format::kE8M0),
                      .global_form = m.global_form,
                      .has_float_scales = !q->scheme.scale_format,
                      .is_rowwise = q->axis == Axis::kRow});
  }

  /// The rest of a `View`, after its pointer.
  void put_extents(const ArrayView& array) const {
    const int rank = parameter.rank;
    const std::span shape(static_cast<std::int64_t*>(out) + 1, rank);
    const std::span strides(shape.data() + rank, rank);
    std::ranges::fill(shape, 1);
    for (int axis = array.shape.rank() - 1; axis >= 0; --axis) {
      const int to = std::max(axis - array.shape.rank() + rank, 0);
      if (shape[to] == 1) {
        strides[to] = array.strides[axis];
      } else if (array.shape[axis] != 1 && array.strides[axis] != shape[to] * strides[to] && array.shape.count() != 0) {
        refuse<ShapeError>("has shape ", array.shape, " and strides ", array.strides,
                           ", expected leading dimensions that merge into a View of rank ", rank);
      }
      shape[to] *= array.shape[axis];
    }
  }

  template <class T>
  void put(const T& value) const {
    std::memcpy(out, static_cast<const void*>(&value), sizeof(value));  // NOLINT(bugprone-sizeof-expression)
  }

  void require(bool condition, const char* given) const {
    if (!condition) {
      refuse<TypeError>("is ", given, ", expected ", expectation(parameter));
    }
  }

  void check_device(Device given) const {
    if (given != device) {
      refuse<ValueError>("is on ", given, ", expected ", device);
    }
  }

  template <class Refusal, class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw Refusal("", kernel, ": argument ", position + 1, " ", parts...);
  }
};

}  // namespace

Argument::Argument(const TensorView& tensor) {
  constexpr Element kByDType[] = {Element::kFloat32, Element::kBFloat16, Element::kFloat16, Element::kUInt8};
  value = ArrayView{tensor.data, kByDType[static_cast<int>(tensor.dtype)], tensor.shape, tensor.strides, tensor.device};
}

PackedArguments::PackedArguments(const std::string& kernel, Device device, std::span<const Parameter> parameters,
                                 std::span<const Argument> arguments)
    : pointers_(parameters.size()) {
  if (arguments.size() != parameters.size()) {
    throw TypeError("", kernel, ": got ", arguments.size(), " arguments, expected ", parameters.size());
  }
  const auto slots_of = [](const Parameter& parameter) { return ceil_div(parameter.bytes, sizeof(Slot)); };
  Index slots = 0;
  for (const Parameter& parameter : parameters) {
    slots += slots_of(parameter);
  }
  slots_.resize(slots);
  Slot* next = slots_.data();
  for (std::size_t i = 0; i < parameters.size(); next += slots_of(parameters[i++])) {
    pointers_[i] = next;
    std::visit(Packer{kernel, i, device, parameters[i], next}, arguments[i].value);
  }
}

}  // namespace nybble::jit
