#include "function.h"

#include <nanobind/stl/string.h>

#include <list>
#include <map>

#include "nybble/function.h"
#include "operand.h"
#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

/// The interpreter's lock guards it. Nothing leaves it, since a compiled graph or a backward pass may hold any key,
/// and it is never destroyed, since a daemon thread may still be running its code.
auto& functions() {
  static auto* const by_key = new std::map<std::string, ElementwiseFunction, std::less<>>;
  return *by_key;
}

void define(std::string key, std::string name, int arity, std::string value, std::string gradient, int cost, bool debug,
            bool lineinfo) {
  functions().try_emplace(std::move(key), FunctionDefinition{std::move(name), arity, std::move(value),
                                                             std::move(gradient), cost, debug, lineinfo});
}

/// `quantized` has a bit for each input that is a QuantizedTensor. With a scheme, the result is the `parts` of one.
nb::object run(std::string_view key, nb::handle objects, unsigned quantized, OptionalName dtype_name,
               const Scheme* scheme, nb::handle seed_object) {
  const ElementwiseFunction* function = find_function(key);
  if (function == nullptr || nb::len(objects) == 0) {
    throw ValueError("no traced function has the key ", key, " and ", nb::len(objects), " arguments");
  }
  std::list<OperandArray> arrays;
  std::vector<Operand> inputs;
  for (const nb::handle object : objects) {
    const bool is_quantized = (quantized >> inputs.size() & 1U) != 0;
    const std::string name = "argument " + std::to_string(inputs.size() + 1);
    inputs.push_back(arrays.emplace_back(function->name().c_str(), name.c_str(), object, is_quantized).operand());
  }
  const std::optional<DType> dtype = parse_optional<DType>("out_dtype", dtype_name);
  Call call(arrays.front().array());
  if (scheme == nullptr) {
    return call.result_of([&](const Context& ctx) { return evaluate(ctx, *function, inputs, dtype); });
  }
  const Seed seed(seed_object);
  const QuantizeOptions options{.seed = seed.value(), .seed_offset = seed.offset()};
  return parts(call, call.run([&](const Context& ctx) {
    return evaluate_quantized(ctx, *function, inputs, *scheme, dtype.value_or(DType::kFloat32), options);
  }));
}

void bind(nb::module_& module) {
  module.def("define_function", define);
  module.def("evaluate_function", run, "key"_a, "inputs"_a, "quantized"_a, "dtype"_a.none(),
             "scheme"_a.none() = nb::none(), "seed"_a.none() = nb::none());
}

const Bindings kBindings(bind);

}  // namespace

const ElementwiseFunction* find_function(std::string_view name) {
  const auto found = functions().find(name);
  return found != functions().end() ? &found->second : nullptr;
}

Nonlinearity nonlinearity_of(std::string_view name, bool gated, const std::vector<float>& clamp) {
  const ElementwiseFunction* function = find_function(name);
  return {function != nullptr ? Activation::kIdentity : parse<Activation>("activation", name), gated,
          clamp.empty() ? std::nullopt : std::optional(GateClamp{clamp.at(0), clamp.at(1), clamp.at(2)}), function};
}

}  // namespace nybble::python
