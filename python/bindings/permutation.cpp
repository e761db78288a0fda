// Links cross as int32 [tokens, slots, 2].
#include "nybble/permutation.h"

#include "bindings.h"
#include "integers.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

std::span<Link> links_of(const char* op, nb::handle links, nb::handle beside = {}) {
  return integers_of<Link>(op, "row_id_map", links, beside, sizeof(Link::row));
}

Routes routes_of(const char* op, nb::handle links, nb::handle beside) {
  const std::span<Link> all = links_of(op, links, beside);
  const nb::object shape = links.attr("shape");
  const Routes routes{all.data(), nb::cast<std::int64_t>(shape[0]), nb::cast<std::int64_t>(shape[1])};
  if (routes.tokens * routes.slots != std::ssize(all)) {
    throw ShapeError(op, ": row_id_map has shape ", nb::str(shape).c_str(), ", expected [tokens, slots, 2]");
  }
  return routes;
}

nb::tuple spread(nb::handle tokens_object, nb::handle links, std::int64_t rows, nb::handle weights_object,
                 nb::handle dot_with_object) {
  const Array tokens("moe_permute", "inp", tokens_object);
  const OptionalArray weights("moe_permute", "probs", weights_object);
  const OptionalArray dot_with("moe_permute", "dot_with", dot_with_object);
  const Routes routes = routes_of("moe_permute", links, tokens_object);
  Call call(tokens);
  const SpreadResult result = call.run([&](const Context& ctx) {
    return spread_rows(ctx, tokens.view(), routes, rows, {weights.view(), dot_with.view()});
  });
  return nb::make_tuple(call.wrap(result.rows), call.wrap(result.dots));
}

nb::object combine(nb::handle rows_object, nb::handle links, nb::handle weights_object) {
  const Array rows("moe_unpermute", "inp", rows_object);
  const OptionalArray weights("moe_unpermute", "merging_probs", weights_object);
  const Routes routes = routes_of("moe_unpermute", links, rows_object);
  return Call(rows).result_of(
      [&](const Context& ctx) { return combine_rows(ctx, rows.view(), routes, weights.view()); });
}

void choose(nb::handle scores_object, std::int64_t k, nb::handle chosen_object, nb::handle mask_object) {
  const Array scores("choose_experts", "scores", scores_object);
  const auto chosen = integers_of<std::int64_t>("choose_experts", "chosen", chosen_object);
  const auto mask = integers_of<std::uint8_t>("choose_experts", "mask", mask_object);
  Call(scores).run([&](const Context& ctx) { choose_experts(ctx, scores.view(), k, chosen, mask); });
}

void by_mask(nb::handle mask, std::int64_t experts, nb::handle offsets, std::int64_t rows, nb::handle links) {
  using Offsets = std::span<const std::int64_t>;
  route_by_mask(integers_of<const std::uint8_t>("moe_permute", "routing_map", mask), experts,
                offsets.is_none() ? Offsets() : integers_of<const std::int64_t>("moe_permute", "pad_offsets", offsets),
                rows, links_of("moe_permute", links));
}

void by_index(nb::handle choices, std::int64_t slots, std::int64_t rows, nb::handle links) {
  route_by_index(integers_of<const std::int64_t>("moe_permute", "routing_map", choices), slots, rows,
                 links_of("moe_permute", links));
}

void bind(nb::module_& module) {
  module.def("spread_rows", spread, "tokens"_a, "links"_a, "rows"_a, "weights"_a.none(), "dot_with"_a.none());
  module.def("combine_rows", combine, "rows"_a, "links"_a, "weights"_a.none());
  module.def("route_by_mask", by_mask, "mask"_a, "experts"_a, "offsets"_a.none(), "rows"_a, "links"_a);
  module.def("choose_experts", choose);
  module.def("route_by_index", by_index);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
