// Arithmetic on the shapes and strides of a product's tensors.
#pragma once

#include <optional>

#include "core/arithmetic.h"
#include "nybble/tensor.h"

namespace nybble {

/// `shape` without its last `omitted` sizes, followed by `sizes`.
Shape with_last(const Shape& shape, int omitted, std::initializer_list<Index> sizes = {});

/// Both give nothing if the shapes do not broadcast.
std::optional<Shape> broadcast(const Shape& left, const Shape& right);
std::optional<TensorView> broadcast_to(const TensorView& x, const Shape& shape);

/// The position in a stack of shape `own` that entry `index` of `shape`, to which it broadcasts, reads.
Index broadcast_index(Index index, const Shape& shape, const Shape& own);

/// `x` with a dimension of size 1 that has `after` others after it.
TensorView unsqueezed(TensorView x, int after);

/// Whether the spans from their first to their last bytes meet.
bool may_overlap(const TensorView& left, const TensorView& right);
/// The same, but it knows that the rows of two matrices can interleave, as the halves of a wider one do.
bool may_share_elements(const TensorView& left, const TensorView& right);
bool is_same_view(const TensorView& left, const TensorView& right);
/// Whether no two indices share an element, as far as sorting the strides shows it.
bool has_distinct_elements(const TensorView& x);

}  // namespace nybble
