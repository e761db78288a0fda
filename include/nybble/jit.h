// Your own CUDA C++ kernels, compiled at run time against nybble's formats. The same source runs on a GPU, through
// NVRTC, and on the CPU, through the machine's C++ compiler and a harness that runs each thread as a fiber.
#pragma once

#include <concepts>
#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "nybble/compile_error.h"
#include "nybble/kernel/parameter.h"
#include "nybble/quantized_tensor.h"

namespace nybble::jit {

/// CUDA C++ or, for linking, also PTX, a cubin, LTO-IR, a fatbin, an object or an archive. The content says which.
struct NYBBLE_API Source {
  std::string content;
  std::filesystem::path path;  ///< if it has one: for messages, debuggers, and includes beside it

  /// Throws ValueError if the file cannot be read.
  static Source from_file(const std::filesystem::path& path);
};

struct Options {
  /// Searched after nybble's headers, and before NYBBLE_JIT_INCLUDE_PATH and the CUDA toolkit.
  std::vector<std::filesystem::path> include_dirs;
  std::map<std::string, std::string> defines;
  std::vector<Source> link;
  /// Kernels to compile together with the source's plain ones, with which they then share `__device__` variables.
  /// Any other template or kernel in a namespace is compiled by itself when it is looked up.
  std::vector<std::string> kernels;
  /// What to compile for at once: "cpu", or a name such as "sm_90a" or "compute_80", which needs no GPU. By default
  /// the first GPU, or else the CPU. A launch on another device compiles again.
  std::string arch;
  bool debug = false;                 ///< no optimisation, names for a debugger, and checked indices in views
  bool lineinfo = false;              ///< source lines for a profiler
  bool relocatable = false;           ///< keeps device functions, so that the PTX or cubin can be linked
  std::vector<std::string> sanitize;  ///< on the CPU: "address" and "undefined"
};

/// An array of any element type.
struct ArrayView {
  void* data = nullptr;
  Element element = Element::kOther;
  Shape shape;
  Shape strides;  ///< in elements
  Device device;
  bool is_writable = true;
};

/// One argument of a launch. It borrows arrays, quantized tensors, and the bytes of a struct.
struct NYBBLE_API Argument {
  // NOLINTBEGIN(google-explicit-constructor)
  Argument(std::nullptr_t) {}
  Argument(std::same_as<bool> auto flag) : value(flag) {}
  Argument(std::signed_integral auto number) : value(std::int64_t{number}) {}
  template <std::unsigned_integral Unsigned>
    requires(!std::same_as<Unsigned, bool>)
  Argument(Unsigned number) : value(std::uint64_t{number}) {}
  Argument(std::floating_point auto number) : value(static_cast<double>(number)) {}
  Argument(const ArrayView& array) : value(array) {}
  Argument(const TensorView& tensor);
  Argument(const QuantizedTensor& tensor) : value(&tensor) {}
  Argument(std::span<const std::byte> bytes) : value(bytes) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<std::nullptr_t, bool, std::int64_t, std::uint64_t, double, ArrayView, const QuantizedTensor*,
               std::span<const std::byte>>
      value;
};

struct Dimensions {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
};

struct Launch {
  Dimensions grid;  ///< an empty one runs nothing
  Dimensions block;
  std::int64_t shared_bytes = 0;
  bool cooperative = false;  ///< keeps all blocks resident at once, which a grid sync needs
};

/// What a compiler made. Both `ptx` and `cubin` are empty for the CPU.
struct Code {
  std::string log;
  std::string ptx;
  std::string cubin;
};

/// Copies share one kernel, which any thread may launch.
class NYBBLE_API Kernel {
 public:
  /// Runs on the context's device: at once on the CPU, and else on its stream. Before that, throws TypeError or
  /// ValueError for arguments that do not fit the parameters, and for a cooperative launch that would hang.
  /// On the CPU a deadlock or a failed assertion is a DeviceError.
  void launch(const Context& ctx, const Launch& launch, std::span<const Argument> arguments) const;
  void launch(const Context& ctx, const Launch& launch, std::initializer_list<Argument> arguments) const {
    this->launch(ctx, launch, std::span(arguments.begin(), arguments.size()));
  }

  /// The most blocks that a cooperative launch may have.
  [[nodiscard]] std::int64_t max_cooperative_blocks(Device device, Dimensions block,
                                                    std::int64_t shared_bytes = 0) const;

  [[nodiscard]] const std::string& name() const;
  /// For the module's `arch`.
  [[nodiscard]] const Code& code() const;

 private:
  friend class Module;
  struct State;
  explicit Kernel(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

class NYBBLE_API Module {
 public:
  /// Throws CompileError, or DeviceError if the compiler is missing.
  explicit Module(Source source, Options options = {});

  /// The kernel with a name such as "scale" or "mine::scale<nybble::E2M1, 32>". Throws CompileError if there is none.
  Kernel operator[](const std::string& name) const;

  /// "cpu", or the GPU architecture that `code` is for.
  [[nodiscard]] const std::string& arch() const;
  [[nodiscard]] const Code& code() const;
  /// The source as LTO-IR, for another link. Throws ValueError if `arch` is "cpu".
  [[nodiscard]] std::string lto_ir() const;

 private:
  friend class Kernel;
  struct State;

  std::shared_ptr<State> state_;
};

inline Module compile(std::string source, Options options = {}) {
  return Module({std::move(source)}, std::move(options));
}

}  // namespace nybble::jit
