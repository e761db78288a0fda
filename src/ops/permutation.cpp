#include "core/permutation.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "ops/common.h"

namespace nybble {
namespace {

void check_links(const char* op, std::size_t entries, Index slots, Index rows, std::span<const Link> links) {
  if (slots < 0 || slots > INT32_MAX || (slots == 0 ? entries : entries % slots) != 0 || links.size() != entries) {
    throw ShapeError(op, ": got ", entries, " entries and ", links.size(), " links, expected ", slots,
                     " of each for every token");
  }
  if (rows < 0 || rows > INT32_MAX) {
    throw ValueError(op, ": rows is ", rows, ", expected 0 to 2^31 - 1");
  }
}

Link link_to(Index row, Index rows, Index slot) {
  return {static_cast<std::int32_t>(row >= 0 && row < rows ? row : -1), static_cast<std::int32_t>(slot)};
}

/// The matrix `x`, copied unless its rows are contiguous.
Tensor with_contiguous_rows(const Context& ctx, const char* op, const char* name, const TensorView& x) {
  check_values(op, name, x, ctx);
  if (x.shape.rank() != 2) {
    throw ShapeError(op, ": ", name, " has shape ", x.shape, ", expected a matrix");
  }
  return x.strides[1] == 1 ? Tensor{x, nullptr} : contiguous_copy(ctx, x);
}

const float* checked_weights(const Context& ctx, const char* op, const Routes& routes,
                             const std::optional<TensorView>& weights) {
  if (routes.tokens < 0 || routes.slots < 0) {
    throw ShapeError(op, ": routes have ", routes.tokens, " tokens and ", routes.slots, " slots, expected 0 or more");
  }
  if (!weights) {
    return nullptr;
  }
  check_state(op, "weights", *weights, routes.tokens * routes.slots, ctx);
  return weights->as<const float>();
}

/// Each choice's rank among the distinct experts, so that counting needs no more room than there are choices.
std::vector<Index> ranked(std::span<const std::int64_t> choices) {
  std::vector<Index> experts(choices.begin(), choices.end());
  std::ranges::sort(experts);
  std::vector<Index> ranks(choices.size());
  std::ranges::transform(choices, ranks.begin(), [&](Index expert) {
    return expert < 0 ? -1 : std::ranges::lower_bound(experts, expert) - experts.begin();
  });
  return ranks;
}

}  // namespace

void choose_experts(const Context& ctx, const TensorView& scores, std::int64_t k, std::span<std::int64_t> chosen,
                    std::span<std::uint8_t> mask) {
  check_values("choose_experts", "scores", scores, ctx);
  check_device("choose_experts", "scores", scores.device, {});
  if (scores.shape.rank() < 1 || k < 1 || k > scores.shape[-1] || scores.shape[-1] > INT32_MAX) {
    throw ShapeError("choose_experts: scores has shape ", scores.shape, " and k is ", k,
                     ", expected [..., experts] with 1 <= k <= experts < 2^31");
  }
  if (std::ssize(chosen) != scores.shape.count(1) * k || std::ssize(mask) != scores.count()) {
    throw ShapeError("choose_experts: chosen and mask have ", chosen.size(), " and ", mask.size(),
                     " entries, expected ", scores.shape.count(1) * k, " and ", scores.count());
  }
  cpu::top_k(ctx, matrix_of(with_mergeable_rows(ctx, scores)), k, chosen.data(), mask.data());
}

void route_by_mask(std::span<const std::uint8_t> mask, std::int64_t experts, std::span<const std::int64_t> offsets,
                   std::int64_t rows, std::span<Link> links) {
  check_links("route_by_mask", mask.size(), experts, rows, links);
  if (!offsets.empty() && std::ssize(offsets) != experts) {
    throw ShapeError("route_by_mask: got ", offsets.size(), " offsets, expected one for each of ", experts, " experts");
  }
  std::vector<Index> next_row(experts);
  for (Index first = 0; first < std::ssize(mask); first += experts) {
    // Without a branch, which would be as hard to predict as the router.
    Index count = 0;
    for (Index expert = 0; expert < experts; ++expert) {
      links[first + count].slot = static_cast<std::int32_t>(expert);
      count += mask[first + expert] != 0 ? 1 : 0;
    }
    std::memset(static_cast<void*>(links.data() + first + count), -1, (experts - count) * sizeof(Link));
    for (const Link link : links.subspan(first, count)) {
      ++next_row[link.slot];
    }
  }
  std::exclusive_scan(next_row.begin(), next_row.end(), next_row.begin(), Index{0});
  for (Index expert = 0; expert < std::ssize(offsets); ++expert) {
    next_row[expert] += std::min(offsets[expert], rows);
  }
  for (Index first = 0; first < std::ssize(mask); first += experts) {
    for (Index i = first; i < first + experts && links[i].slot >= 0; ++i) {
      links[i] = link_to(next_row[links[i].slot]++, rows, links[i].slot);
    }
  }
}

void route_by_index(std::span<const std::int64_t> choices, std::int64_t slots, std::int64_t rows,
                    std::span<Link> links) {
  constexpr Index kFewExperts = 4096;
  check_links("route_by_index", choices.size(), slots, rows, links);
  const Index last_expert = choices.empty() ? 0 : std::max<Index>(std::ranges::max(choices), 0);
  if (last_expert >= std::max(std::ssize(choices), kFewExperts)) {
    route_by_index(ranked(choices), slots, rows, links);
    return;
  }
  std::vector<Index> next_row(last_expert + 1);
  for (const Index expert : choices) {
    next_row[std::max<Index>(expert, 0)] += expert >= 0 ? 1 : 0;
  }
  std::exclusive_scan(next_row.begin(), next_row.end(), next_row.begin(), Index{0});
  for (Index first = 0; first < std::ssize(choices); first += slots) {
    for (Index slot = 0; slot < slots; ++slot) {
      const Index expert = choices[first + slot];
      links[first + slot] = link_to(expert < 0 ? -1 : next_row[expert]++, rows, slot);
    }
  }
}

SpreadResult spread_rows(const Context& ctx, const TensorView& tokens, const Routes& routes, std::int64_t rows,
                         const SpreadOptions& options) {
  const Tensor source = with_contiguous_rows(ctx, "spread_rows", "tokens", tokens);
  if (tokens.shape[0] != routes.tokens) {
    throw ShapeError("spread_rows: tokens has shape ", tokens.shape, ", expected the ", routes.tokens,
                     " rows of routes");
  }
  SpreadResult result{ctx.empty({rows, tokens.shape[1]}, tokens.dtype)};
  RowExchange exchange{matrix_of(source), matrix_of(result.rows), routes,
                       checked_weights(ctx, "spread_rows", routes, options.weights)};
  Tensor dot_with;
  if (options.dot_with) {
    dot_with = with_contiguous_rows(ctx, "spread_rows", "dot_with", *options.dot_with);
    if (dot_with.dtype != tokens.dtype) {
      throw TypeError("spread_rows: dot_with is ", dot_with.dtype, ", expected ", tokens.dtype, " like tokens");
    }
    if (dot_with.shape != result.rows.shape) {
      throw ShapeError("spread_rows: dot_with has shape ", dot_with.shape, ", expected ", result.rows.shape);
    }
    exchange.dot_with = matrix_of(dot_with);
    exchange.dots = result.dots.emplace(ctx.empty({routes.tokens, routes.slots}, DType::kFloat32)).as<float>();
  }
  backend::spread_rows(ctx, exchange);
  return result;
}

Tensor combine_rows(const Context& ctx, const TensorView& rows, const Routes& routes,
                    const std::optional<TensorView>& weights) {
  const Tensor source = with_contiguous_rows(ctx, "combine_rows", "rows", rows);
  const float* factors = checked_weights(ctx, "combine_rows", routes, weights);
  Tensor tokens = ctx.empty({routes.tokens, rows.shape[1]}, rows.dtype);
  backend::combine_rows(ctx, {matrix_of(tokens), matrix_of(source), routes, factors});
  return tokens;
}

}  // namespace nybble
