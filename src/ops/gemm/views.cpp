#include "ops/gemm/views.h"

#include <bit>
#include <cstdlib>

#include "core/matrix.h"

namespace nybble {
namespace {

using Sizes = std::array<Index, Shape::kMaxRank + 2>;

Shape inserted(const Shape& shape, int after, Index value) {
  Sizes sizes{};
  auto* place = std::copy(shape.begin(), shape.end() - after, sizes.begin());
  *place = value;
  return Shape({sizes.data(), std::copy(shape.end() - after, shape.end(), place + 1)});
}

std::pair<Index, Index> span_of(const TensorView& x) {
  Index first = std::bit_cast<Index>(x.data);
  Index last = first + size_of(x.dtype);
  for (int i = 0; i < x.shape.rank(); ++i) {
    (x.strides[i] < 0 ? first : last) += (x.shape[i] - 1) * x.strides[i] * size_of(x.dtype);
  }
  return {first, last};
}

}  // namespace

Shape with_last(const Shape& shape, int omitted, std::initializer_list<Index> sizes) {
  Sizes all{};
  auto* end = std::copy(shape.begin(), shape.end() - std::min(omitted, shape.rank()), all.begin());
  return Shape({all.data(), std::ranges::copy(sizes, end).out});
}

std::optional<Shape> broadcast(const Shape& left, const Shape& right) {
  Shape result = left.rank() >= right.rank() ? left : right;
  for (int i = -1; i >= -std::min(left.rank(), right.rank()); --i) {
    if (left[i] != right[i] && left[i] != 1 && right[i] != 1) {
      return std::nullopt;
    }
    result[i] = left[i] == 1 ? right[i] : left[i];
  }
  return result;
}

std::optional<TensorView> broadcast_to(const TensorView& x, const Shape& shape) {
  if (broadcast(x.shape, shape) != shape) {
    return std::nullopt;
  }
  TensorView result = x;
  result.shape = result.strides = shape;
  for (int i = -1; i >= -shape.rank(); --i) {
    result.strides[i] = i >= -x.shape.rank() && x.shape[i] == shape[i] ? x.strides[i] : 0;
  }
  return result;
}

Index broadcast_index(Index index, const Shape& shape, const Shape& own) {
  Index position = 0;
  Index stride = 1;
  for (int i = -1; i >= -own.rank(); index /= shape[i], stride *= own[i--]) {
    position += own[i] == 1 ? 0 : index % shape[i] * stride;
  }
  return position;
}

TensorView unsqueezed(TensorView x, int after) {
  x.shape = inserted(x.shape, after, 1);
  x.strides = inserted(x.strides, after, 0);
  return x;
}

bool may_overlap(const TensorView& left, const TensorView& right) {
  const auto [left_first, left_last] = span_of(left);
  const auto [right_first, right_last] = span_of(right);
  return left.count() != 0 && right.count() != 0 && left_first < right_last && right_first < left_last;
}

bool may_share_elements(const TensorView& left, const TensorView& right) {
  if (!may_overlap(left, right)) {
    return false;
  }
  const auto runs_of = [](const TensorView& x) {
    const std::optional<Matrix> rows = merge_rows(x);
    return rows && rows->col_stride != 1 ? std::optional(rows->transposed()) : rows;
  };
  const std::optional<Matrix> x = runs_of(left);
  const std::optional<Matrix> y = runs_of(right);
  if (!x || !y || x->col_stride != 1 || y->col_stride != 1 || y->row_stride <= 0) {
    return true;
  }
  const Index stride = y->row_stride * size_of(y->dtype);
  for (Index row = 0; row < x->rows; ++row) {
    const Index start = x->at(row, 0) - y->data;
    const Index end = start + x->cols * size_of(x->dtype);
    const Index last_begun = std::min((end - 1) / stride, y->rows - 1);
    if (end > 0 && start < last_begun * stride + y->cols * size_of(y->dtype)) {
      return true;
    }
  }
  return false;
}

bool is_same_view(const TensorView& left, const TensorView& right) {
  return left.data == right.data && left.dtype == right.dtype && left.shape == right.shape &&
         left.strides == right.strides;
}

bool has_distinct_elements(const TensorView& x) {
  std::array<std::pair<Index, Index>, Shape::kMaxRank> dimensions{};  // strides and steps
  for (int i = 0; i < x.shape.rank(); ++i) {
    dimensions[i] = {std::abs(x.strides[i]), x.shape[i] - 1};
  }
  std::ranges::sort(dimensions);
  Index reach = 0;
  for (const auto& [stride, steps] : dimensions) {
    if (steps > 0 && stride <= reach) {
      return x.count() == 0;
    }
    reach += stride * steps;
  }
  return true;
}

}  // namespace nybble
