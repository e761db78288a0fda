#include "nybble/communicator.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

nb::object collective_error() { return nb::module_::import_("nybble.distributed.errors").attr("CollectiveError"); }

/// The call that this thread is in, which knows the PyTorch tensor behind each buffer on a GPU.
thread_local const Call* current_call = nullptr;

nb::object to_bytes(const Tensor& tensor) {
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(tensor.data, {static_cast<std::size_t>(tensor.count())}, owner));
}

/// An object of `nybble.distributed.networks`.
class PythonNetwork final : public Network {
 public:
  explicit PythonNetwork(nb::handle object)
      : rank_(nb::cast<int>(object.attr("rank"))),
        size_(nb::cast<int>(object.attr("size"))),
        exchange_(object.attr("exchange")) {}
  ~PythonNetwork() override {
    const nb::gil_scoped_acquire held;
    exchange_.reset();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void exchange(const Context& ctx, const Tensor& outbox, std::span<const Extent> sends, const Tensor& inbox,
                std::span<const Extent> receives, Seconds timeout) override {
    const nb::gil_scoped_acquire held;
    const auto cut = [&](const Tensor& box, std::span<const Extent> extents) {
      const nb::object bytes = ctx.device.type == Device::Type::kCpu ? to_bytes(box) : current_call->wrap(box);
      nb::list parts;
      for (const Extent extent : extents) {
        parts.append(bytes[nb::slice(extent.offset, extent.offset + extent.bytes)]);
      }
      return parts;
    };
    try {
      exchange_(cut(outbox, sends), cut(inbox, receives), timeout.count());
    } catch (const nb::python_error& error) {
      if (error.matches(collective_error())) {
        throw CollectiveError(nb::str(error.value()).c_str());
      }
      throw;
    }
  }

 private:
  int rank_;
  int size_;
  nb::object exchange_;
};

/// Runs `work(context, x, out)`.
template <class Work>
auto on_arrays(const char* op, nb::handle x_object, nb::handle out_object, const Work& work) {
  const Array x(op, "x", x_object);
  const std::optional<Array> out =
      out_object.is(x_object) ? std::nullopt : std::optional<Array>(std::in_place, op, "out", out_object);
  Call call(x);
  current_call = &call;
  return call.run([&](const Context& ctx) { return work(ctx, x.view(), out ? out->view() : x.view()); });
}

template <auto kMethod>
auto bound(const char* op) {
  return [op](Communicator& self, nb::handle x_object, nb::handle out_object, const CollectiveOptions& options) {
    on_arrays(op, x_object, out_object, [&](const Context& ctx, const TensorView& x, const TensorView& out) {
      (self.*kMethod)(ctx, x, out, options);
    });
  };
}

void bind_communicator(nb::module_& module) {
  using Counts = std::vector<std::int64_t>;
  nb::class_<Communicator>(module, "Communicator")
      .def("__init__",
           [](Communicator* self, nb::handle object, double timeout, bool shared_memory, std::string_view gpu_route) {
             auto network = std::make_shared<PythonNetwork>(object);
             const CommunicatorOptions options{Seconds(timeout), shared_memory, parse<GpuRoute>("gpu_route", gpu_route),
                                               run_signal_handlers};
             const Unlocked released;
             new (self) Communicator(network, options);
           })
      .def("uses_shared_memory", &Communicator::uses_shared_memory)
      .def("all_reduce", bound<&Communicator::all_reduce>("all_reduce"))
      .def("reduce_scatter", bound<&Communicator::reduce_scatter>("reduce_scatter"))
      .def("all_gather", bound<&Communicator::all_gather>("all_gather"))
      .def("all_to_all",
           [](Communicator& self, nb::handle x_object, nb::handle out_object, const CollectiveOptions& options,
              const Counts& counts, const Counts& out_counts) {
             on_arrays("all_to_all", x_object, out_object, [&](const Context& ctx, const auto& x, const auto& out) {
               self.all_to_all(ctx, x, counts, out, out_counts, options);
             });
           })
      .def("broadcast",
           [](Communicator& self, nb::handle /*x*/, nb::handle out_object, const CollectiveOptions& options, int root) {
             on_arrays("broadcast", out_object, out_object,
                       [&](const Context& ctx, const auto& x, const auto&) { self.broadcast(ctx, x, root, options); });
           })
      .def("explain",
           [](Communicator& self, nb::handle object, const CollectiveOptions& options) {
             return on_arrays("explain", object, object, [&](const Context& ctx, const auto& x, const auto&) {
               return self.explain(ctx, x, options);
             });
           })
      .def("barrier", &Communicator::barrier, nb::call_guard<Unlocked>())
      .def("channel", &Communicator::channel);
}

void bind_channel(nb::module_& module) {
  nb::class_<Channel>(module, "Channel")
      .def("window", [](const Channel& self) { return to_bytes(self.window()); })
      .def("put", [](const Channel& self, nb::handle x,
                     std::int64_t offset) { self.put(Array("put", "x", x).view(), offset); })
      .def("get", [](const Channel& self, nb::handle out,
                     std::int64_t offset) { self.get(Array("get", "out", out).view(), offset); })
      .def("signal", &Channel::signal)
      .def(
          "wait",
          [](const Channel& self, std::optional<double> timeout) {
            self.wait(timeout ? std::optional(Seconds(*timeout)) : std::nullopt);
          },
          "timeout"_a.none(), nb::call_guard<Unlocked>());
}

void bind(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const CollectiveError& error) {
      PyErr_SetObject(collective_error().ptr(), to_text(error.what()).ptr());
    }
  });
  nb::class_<CollectiveOptions>(module, "CollectiveOptions")
      .def(
          "__init__",
          [](CollectiveOptions* self, std::optional<Scheme> scheme, OptionalName format, std::string_view op,
             std::string_view accumulate, OptionalName algorithm, std::optional<std::uint64_t> seed) {
            new (self) CollectiveOptions{scheme,
                                         parse_optional<Format>("format", format),
                                         parse<ReduceOp>("op", op),
                                         parse<DType>("accumulate", accumulate),
                                         parse_optional<Algorithm>("algorithm", algorithm),
                                         seed};
          },
          "scheme"_a.none(), "format"_a.none(), "op"_a, "accumulate"_a, "algorithm"_a.none(), "seed"_a.none());
  bind_communicator(module);
  bind_channel(module);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
