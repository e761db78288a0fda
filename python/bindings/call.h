// One call into the library: on the device, stream and allocator of the framework that its first array came from.
#pragma once

#include <utility>
#include <vector>

#include "arrays.h"
#include "nybble/context.h"

namespace nybble::python {

/// Lets other Python threads run. Unlike `nb::gil_scoped_release`, it does not abort a process that exits meanwhile.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

/// A heartbeat: runs Python's signal handlers and throws what they raise. Any thread may call it, locked or not.
void run_signal_handlers();
/// Tells that which thread Python runs them on.
void find_main_thread();

class Call final : private std::pmr::memory_resource {
 public:
  explicit Call(const Array& lead);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() override = default;

  /// Runs `work(context)`. Other Python threads go on meanwhile, unless it only queues work for a GPU.
  template <class Work>
  auto run(const Work& work) {
    std::optional<Unlocked> released;
    if (context_.device.type == Device::Type::kCpu) {
      released.emplace();
    }
    return work(std::as_const(context_));
  }

  /// The same for work that returns a tensor, which goes to the framework.
  template <class Work>
  nb::object result_of(const Work& work) {
    return wrap(run(work));
  }

  /// Hands a result to the framework.
  [[nodiscard]] nb::object wrap(const Tensor& tensor) const;
  [[nodiscard]] nb::object wrap(const std::optional<Tensor>& tensor) const {
    return tensor ? wrap(*tensor) : nb::none();
  }

 private:
  // A GPU's memory is PyTorch's own tensors, so that its caching, graphs and `record_stream` all know of it.
  struct Allocation {
    std::byte* data;
    std::size_t bytes;
    nb::object tensor;
  };

  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  const Array& lead_;
  Context context_;
  std::vector<Allocation> allocations_;
};

}  // namespace nybble::python
