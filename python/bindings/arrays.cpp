#include "arrays.h"

#include <array>
#include <bit>
#include <memory>

#include "exchange.h"

namespace nybble::python {

namespace dlpack = nb::dlpack;

// DLPack 1.3's DLManagedTensorVersioned and DLPackExchangeAPI, which nanobind does not declare.
struct ManagedTensor {
  std::uint32_t major = 1;
  std::uint32_t minor = 3;
  void* manager = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
  std::uint64_t flags = 0;
  dlpack::dltensor tensor;
};

struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* managed_from_object;
  int (*managed_to_object)(ManagedTensor*, void** object);
  int (*view_from_object)(void* object, dlpack::dltensor*);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

namespace {

std::optional<int> emulated_device;
void* emulated_stream = nullptr;
std::uintptr_t emulated_tag = 0;

constexpr dlpack::dtype dlpack_type(dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

// In the order of DType.
constexpr std::array kDlpackTypes = {
    dlpack_type(dlpack::dtype_code::Float, 32), dlpack_type(dlpack::dtype_code::Bfloat, 16),
    dlpack_type(dlpack::dtype_code::Float, 16), dlpack_type(dlpack::dtype_code::UInt, 8)};

const ExchangeTable* exchange_table(nb::handle type) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, attribute, nb::none());
  if (capsule.is_none()) {
    return nullptr;
  }
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table == nullptr) {
    throw nb::python_error();
  }
  while (table != nullptr && table->major != 1) {
    table = table->older;
  }
  return table != nullptr && table->view_from_object != nullptr ? table : nullptr;
}

std::string describe(nb::handle object, const char* attribute) {
  return nb::str(nb::getattr(object, attribute, nb::str("unknown"))).c_str();
}

[[noreturn]] void refuse_type(const char* op, const char* name, nb::handle object) {
  if (!nb::hasattr(object, "__dlpack__")) {
    throw TypeError(op, ": ", name, " is a ", nb::inst_name(object).c_str(),
                    ", expected a PyTorch tensor or NumPy array");
  }
  throw TypeError(op, ": ", name, " has dtype ", describe(object, "dtype"), ", expected ",
                  std::string_view(name) == "codes" || std::string_view(name) == "data" ? "uint8"
                  : std::string_view(name) == "scales" ? "uint8 or float32"
                                                       : "float32, bfloat16 or float16");
}

[[noreturn]] void refuse_device(const char* op, const char* name, nb::handle object) {
  throw ValueError(op, ": ", name, " is on device ", describe(object, "device"),
                   ", expected cpu, or cuda for a PyTorch tensor");
}

TensorView view_of(const char* op, const char* name, nb::handle object, const dlpack::dltensor& tensor) {
  const auto* type = std::ranges::find(kDlpackTypes, tensor.dtype);
  if (type == kDlpackTypes.end()) {
    refuse_type(op, name, object);
  }
  const bool on_gpu = tensor.device.device_type == nb::device::cuda::value && nb::hasattr(object, "new_empty");
  if (!on_gpu && tensor.device.device_type != nb::device::cpu::value) {
    refuse_device(op, name, object);
  }
  if (tensor.ndim > Shape::kMaxRank) {
    throw ShapeError(op, ": ", name, " has ", tensor.ndim, " dimensions, expected at most ", Shape::kMaxRank);
  }
  TensorView view(static_cast<const std::byte*>(tensor.data) + tensor.byte_offset,
                  static_cast<DType>(type - kDlpackTypes.begin()), Shape(std::span(tensor.shape, tensor.ndim)));
  if (on_gpu) {
    view.device = {Device::Type::kCuda, tensor.device.device_id};
  }
  if (tensor.strides != nullptr) {
    view.strides = Shape(std::span(tensor.strides, tensor.ndim));
  }
  if (tensor.data == nullptr && view.count() != 0) {
    throw TypeError(op, ": ", name, " is a ", nb::inst_name(object).c_str(),
                    " with no memory of its own, expected a plain tensor");
  }
  return view;
}

dlpack::dltensor read_table(const ExchangeTable& table, const char* op, const char* name, nb::handle object) {
  dlpack::dltensor tensor;
  if (table.view_from_object(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    if (const std::string device = describe(object, "device"); device != "cpu" && !device.starts_with("cuda")) {
      refuse_device(op, name, object);
    }
    throw TypeError(op, ": ", name, " has layout ", describe(object, "layout"), " and dtype ",
                    describe(object, "dtype"), ", expected a dense tensor with memory of its own");
  }
  tensor.data = address_on_device(tensor.data);
  return tensor;
}

void* stream_of(const ExchangeTable& table, int device) {
  void* stream = emulated_device ? emulated_stream : nullptr;
  if (!emulated_device && table.current_stream(nb::device::cuda::value, device, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

struct Exported {
  ManagedTensor managed;
  Tensor tensor;
};

nb::object to_framework(const ExchangeTable& table, const Tensor& tensor) {
  auto* exported = new Exported{{}, tensor};
  ManagedTensor& managed = exported->managed;
  managed.manager = exported;
  managed.deleter = [](ManagedTensor* self) { delete static_cast<Exported*>(self->manager); };
  managed.tensor = {.data = tensor.data,
                    .device = {nb::device::cpu::value, 0},
                    .ndim = tensor.shape.rank(),
                    .dtype = kDlpackTypes[static_cast<int>(tensor.dtype)],
                    .shape = &exported->tensor.shape[0],
                    .strides = &exported->tensor.strides[0]};
  void* object = nullptr;
  if (table.managed_to_object(&managed, &object) != 0) {
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(object));
}

nb::object to_numpy(const Tensor& tensor) {
  const bool bfloat16 = tensor.dtype == DType::kBFloat16;
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  std::array<std::size_t, Shape::kMaxRank> shape{};
  std::ranges::copy(tensor.shape, shape.begin());
  const nb::object array = nb::cast(
      nb::ndarray<nb::numpy>(tensor.data, tensor.shape.rank(), shape.data(), owner, tensor.strides.begin(),
                             bfloat16 ? nb::dtype<std::uint16_t>() : kDlpackTypes[static_cast<int>(tensor.dtype)]));
  return bfloat16 ? array.attr("view")(nb::module_::import_("ml_dtypes").attr("bfloat16")) : array;
}

}  // namespace

Array::Array(const char* op, const char* name, nb::handle object)
    : table_(exchange_table(object.type())), object_(nb::borrow(object)) {
  if (table_ != nullptr) {
    read_exchanged(op, name, object);
  } else {
    read_buffer(op, name, object);
  }
}

void* address_on_device(void* data) {
  return data != nullptr ? std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(data) | emulated_tag) : nullptr;
}

bool is_lazily_negated(nb::handle object) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  const nb::object method = nb::getattr(object, is_neg, nb::none());
  return !method.is_none() && method().is(Py_True);
}

std::optional<Exchanged> exchange(const char* op, const char* name, nb::handle object) {
  const ExchangeTable* table = exchange_table(object.type());
  if (table == nullptr) {
    return std::nullopt;
  }
  Exchanged found{read_table(*table, op, name, object), {}};
  if (emulated_device || found.tensor.device.device_type == nb::device::cuda::value) {
    found.device = {Device::Type::kCuda, emulated_device.value_or(found.tensor.device.device_id)};
  } else if (found.tensor.device.device_type != nb::device::cpu::value) {
    refuse_device(op, name, object);
  }
  return found;
}

void* current_stream_of(nb::handle object, int device) { return stream_of(*exchange_table(object.type()), device); }

void Array::read_exchanged(const char* op, const char* name, nb::handle object) {
  if (is_lazily_negated(object)) {
    object = object_ = object.attr("resolve_neg")();
  }
  view_ = view_of(op, name, object, read_table(*table_, op, name, object));
  if (emulated_device) {
    view_.device = {Device::Type::kCuda, *emulated_device};
  }
}

void Array::read_buffer(const char* op, const char* name, nb::handle object) {
  // NumPy has no bfloat16 of its own, and cannot export that of ml_dtypes.
  const bool readable = nb::try_cast(object, buffer_, false);
  const bool bfloat16 = !readable && describe(object, "dtype") == "bfloat16";
  if (!nb::hasattr(object, "dtype") ||
      !(readable || (bfloat16 && nb::try_cast(object.attr("view")("uint16"), buffer_, false)))) {
    refuse_type(op, name, object);
  }
  view_ = view_of(op, name, object,
                  {.data = const_cast<void*>(buffer_.data()),
                   .device = {buffer_.device_type(), buffer_.device_id()},
                   .ndim = static_cast<std::int32_t>(buffer_.ndim()),
                   .dtype = bfloat16 ? kDlpackTypes[static_cast<int>(DType::kBFloat16)] : buffer_.dtype(),
                   .shape = const_cast<std::int64_t*>(buffer_.shape_ptr()),
                   .strides = const_cast<std::int64_t*>(buffer_.stride_ptr())});
}

void Array::emulate_gpu(std::optional<int> device, std::uintptr_t stream, std::uintptr_t address_tag) {
  emulated_device = device;
  emulated_tag = address_tag;
  emulated_stream = std::bit_cast<void*>(stream);
}

void* Array::current_stream() const { return stream_of(*table_, view_.device.index); }

nb::tuple to_tuple(const Shape& shape) {
  nb::list sizes;
  for (const std::int64_t size : shape) {
    sizes.append(size);
  }
  return nb::tuple(sizes);
}

nb::object Array::wrap(const Tensor& tensor) const {
  return table_ != nullptr ? to_framework(*table_, tensor) : to_numpy(tensor);
}

}  // namespace nybble::python
