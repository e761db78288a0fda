// Moves tokens to their experts' rows and back. Every result is the same with any number of threads.
#pragma once

#include <optional>
#include <span>

#include "nybble/context.h"

namespace nybble {

/// That a token's choice number `slot` goes to `row`.
struct alignas(8) Link {
  std::int32_t row = -1;   ///< the link is skipped unless this is one of the rows
  std::int32_t slot = -1;  ///< negative after the token's last link
};

/// `slots` links for each token, in the memory of the context's device. No two have the same row.
struct Routes {
  const Link* links = nullptr;
  std::int64_t tokens = 0;
  std::int64_t slots = 0;
};

/// Fills `chosen` with each token's `k` experts of the highest `scores`, best first, and `mask` with 1 for those and 0
/// for the rest. `scores` is [..., experts], on the host. Of equal scores the first wins, and a NaN beats any number.
NYBBLE_API void choose_experts(const Context& ctx, const TensorView& scores, std::int64_t k,
                               std::span<std::int64_t> chosen, std::span<std::uint8_t> mask);

/// Fills `links`, on the host, so that rows are ordered by expert and then by token. `mask` is [tokens, experts], and
/// its slots are the experts. Only the first `rows` are used. If there are `offsets`, each expert's rows move that far.
NYBBLE_API void route_by_mask(std::span<const std::uint8_t> mask, std::int64_t experts,
                              std::span<const std::int64_t> offsets, std::int64_t rows, std::span<Link> links);

/// The same for `slots` expert numbers a token. Link `i` is that of `choices[i]`, and has no row if that is negative.
NYBBLE_API void route_by_index(std::span<const std::int64_t> choices, std::int64_t slots, std::int64_t rows,
                               std::span<Link> links);

struct SpreadOptions {
  std::optional<TensorView> weights;  ///< float32 [tokens, slots]
  /// Shaped like the result and of its type. Asks for the product of each of its rows with that row's token.
  std::optional<TensorView> dot_with;
};

struct SpreadResult {
  Tensor rows;
  std::optional<Tensor> dots;  ///< float32 [tokens, slots], 0 where there is no link
};

/// Copies each row of the matrix `tokens` along its links, times their weights. Rows that no link reaches are zero.
/// With the gradient of `combine_rows` for `tokens`, and its input for `dot_with`, it is that function's backward pass.
NYBBLE_API SpreadResult spread_rows(const Context& ctx, const TensorView& tokens, const Routes& routes,
                                    std::int64_t rows, const SpreadOptions& options = {});

/// For each token the sum of its rows times their weights, in float32 and in the order of its links.
NYBBLE_API Tensor combine_rows(const Context& ctx, const TensorView& rows, const Routes& routes,
                               const std::optional<TensorView>& weights = {});

}  // namespace nybble
