#include "nybble/matmul.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <list>

#include "function.h"
#include "nybble/tuning.h"
#include "operand.h"
#include "outputs.h"

namespace nybble::python {
namespace {

/// The arguments of Python's `matmul`, as `nybble._matmul.arguments` has checked them. Defaults are left out.
class Arguments {
 public:
  explicit Arguments(const nb::dict& given)
      : a_("matmul", "a", given["a"], given.contains("a_is_quantized")),
        b_("matmul", "b", given["b"], given.contains("b_is_quantized")) {
    for (const auto& [key, value] : given) {
      take(nb::cast<const char*>(key), value);
    }
  }

  [[nodiscard]] Operand a() const { return transpose_a_ ? a_.operand().transposed() : a_.operand(); }
  [[nodiscard]] Operand b() const { return transpose_b_ ? b_.operand().transposed() : b_.operand(); }
  [[nodiscard]] const Array& lead() const { return a_.array(); }

  MatmulOptions options;
  std::optional<Scheme> out_scheme;
  QuantizeOptions quantize_options;

 private:
  void take(const char* key, nb::handle value) {
    const std::string_view name = key;
    const auto view = [&] { return arrays_.emplace_back("matmul", name == "alphas" ? "alpha" : key, value).view(); };
    const auto text = [&] { return nb::cast<std::string_view>(value); };
    using Tensors = std::pair<std::string_view, std::optional<TensorView> MatmulOptions::*>;
    for (const auto& [known, member] : {Tensors{"alphas", &MatmulOptions::alphas},
                                        {"c", &MatmulOptions::c},
                                        {"bias", &MatmulOptions::bias},
                                        {"out", &MatmulOptions::out},
                                        {"aux", &MatmulOptions::aux},
                                        {"amax", &MatmulOptions::amax},
                                        {"bias_grad", &MatmulOptions::bias_grad}}) {
      if (name == known) {
        options.*member = view();
      }
    }
    transpose_a_ |= name == "transpose_a";
    transpose_b_ |= name == "transpose_b";
    options.backward |= name == "backward";
    if (name == "alpha") {
      options.alpha = nb::cast<float>(value);
    } else if (name == "beta") {
      options.beta = nb::cast<float>(value);
    } else if (name == "activation") {
      const Nonlinearity activation = nonlinearity_of(text(), false, {});
      options.activation = activation.activation;
      options.function = activation.function;
    } else if (name == "precision") {
      options.precision = parse<Precision>(name, text());
    } else if (name == "out_dtype") {
      options.out_dtype = parse<DType>(name, text());
    } else if (name == "narrow_cores") {
      options.narrow_cores = parse<NarrowCores>(name, text());
    } else if (name == "solution") {
      options.solution = text();
    } else if (name == "group_sizes") {
      options.group_sizes = group_sizes_ = nb::cast<std::vector<std::int64_t>>(value);
    } else if (name == "out_scheme") {
      out_scheme = nb::cast<const Scheme&>(value);
    } else if (name == "out_multiplier") {
      quantize_options.delayed = {view()};
    } else if (name == "seed") {
      quantize_options.seed = seed_.emplace(value).value();
      quantize_options.seed_offset = seed_->offset();
    }
  }

  OperandArray a_;
  OperandArray b_;
  bool transpose_a_ = false;
  bool transpose_b_ = false;
  std::list<Array> arrays_;
  std::optional<Seed> seed_;
  std::vector<std::int64_t> group_sizes_;
};

nb::object run(const nb::dict& given) {
  const Arguments in(given);
  Call call(in.lead());
  if (const std::optional<Scheme>& scheme = in.out_scheme) {
    return parts(call, call.run([&](const Context& ctx) {
      return matmul_quantized(ctx, in.a(), in.b(), *scheme, in.options, in.quantize_options);
    }));
  }
  const Tensor result = call.run([&](const Context& ctx) { return matmul(ctx, in.a(), in.b(), in.options); });
  return in.options.out ? nb::object(given["out"]) : call.wrap(result);
}

nb::tuple explain(const nb::dict& given) {
  const Arguments in(given);
  const tuning::Explanation found = Call(in.lead()).run(
      [&](const Context& ctx) { return tuning::explain(ctx, in.a(), in.b(), in.options, in.out_scheme); });
  return nb::make_tuple(found.problem.to_json(), found.solution, name_of(found.origin), found.reason, found.candidates);
}

void bind(nb::module_& module) {
  module.def("matmul", run);
  module.def("explain", explain);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
