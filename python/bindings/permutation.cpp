// Links cross as uint8 [tokens, slots, 8].
#include "nybble/permutation.h"

#include "bindings.h"
#include "integers.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

Routes routes_of(const char* op, nb::handle links, Device device) {
  const Shape shape = Array(op, "row_id_map", links).view().shape;
  if (shape.rank() != 3 || shape[2] != sizeof(Link)) {
    throw ShapeError(op, ": row_id_map has ", shape, " bytes, expected [tokens, slots, ", sizeof(Link), "]");
  }
  return {integers_of<const Link>(op, "row_id_map", links, device).data(), shape[0], shape[1]};
}

nb::tuple spread(nb::handle tokens_object, nb::handle links, std::int64_t rows, nb::handle weights_object,
                 nb::handle dot_with_object) {
  const Array tokens("moe_permute", "inp", tokens_object);
  const OptionalArray weights("moe_permute", "probs", weights_object);
  const OptionalArray dot_with("moe_permute", "dot_with", dot_with_object);
  const Routes routes = routes_of("moe_permute", links, tokens.view().device);
  Call call(tokens);
  const SpreadResult result = call.run([&](const Context& ctx) {
    return spread_rows(ctx, tokens.view(), routes, rows, {weights.view(), dot_with.view()});
  });
  return nb::make_tuple(call.wrap(result.rows), call.wrap(result.dots));
}

nb::object combine(nb::handle rows_object, nb::handle links, nb::handle weights_object) {
  const Array rows("moe_unpermute", "inp", rows_object);
  const OptionalArray weights("moe_unpermute", "merging_probs", weights_object);
  const Routes routes = routes_of("moe_unpermute", links, rows.view().device);
  return Call(rows).result_of(
      [&](const Context& ctx) { return combine_rows(ctx, rows.view(), routes, weights.view()); });
}

/// Python sends only CPU tensors here, though a test's stand-in for a GPU has them all count as its own.
template <class T>
std::span<T> on_host(const char* name, nb::handle bytes) {
  const Device device = Array("moe_permute", name, bytes).view().device;
  return integers_of<T>("moe_permute", name, bytes, bytes.attr("is_cpu").is(Py_True) ? device : Device{});
}

void by_mask(nb::handle mask, std::int64_t experts, nb::handle offsets, std::int64_t rows, nb::handle links) {
  using Offsets = std::span<const std::int64_t>;
  route_by_mask(on_host<const std::uint8_t>("routing_map", mask), experts,
                offsets.is_none() ? Offsets() : on_host<const std::int64_t>("pad_offsets", offsets), rows,
                on_host<Link>("row_id_map", links));
}

void by_index(nb::handle choices, std::int64_t slots, std::int64_t rows, nb::handle links) {
  route_by_index(on_host<const std::int64_t>("routing_map", choices), slots, rows, on_host<Link>("row_id_map", links));
}

void bind(nb::module_& module) {
  module.def("spread_rows", spread, "tokens"_a, "links"_a, "rows"_a, "weights"_a.none(), "dot_with"_a.none());
  module.def("combine_rows", combine, "rows"_a, "links"_a, "weights"_a.none());
  module.def("route_by_mask", by_mask, "mask"_a, "experts"_a, "offsets"_a.none(), "rows"_a, "links"_a);
  module.def("route_by_index", by_index);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
