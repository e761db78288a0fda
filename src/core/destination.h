// Where a fused kernel puts its values.
#pragma once

#include <array>
#include <span>

#include "core/backend.h"
#include "core/matrix.h"
#include "nybble/outputs.h"

namespace nybble {

/// What the quantizer must fill of two copies, either of which may be null, and which may share their memory.
class CopiesToFill {
 public:
  CopiesToFill(const QuantizedTensor* rowwise, const QuantizedTensor* columnwise) {
    if (rowwise != nullptr) {
      copies_[count_++] = rowwise;
    }
    if (columnwise != nullptr && (rowwise == nullptr || rowwise->data.owner != columnwise->data.owner)) {
      copies_[count_++] = columnwise;
    }
  }

  [[nodiscard]] bool empty() const { return count_ == 0; }
  operator std::span<const QuantizedTensor* const>() const {  // NOLINT(google-explicit-constructor)
    return std::span(copies_).first(count_);
  }

 private:
  std::array<const QuantizedTensor*, 2> copies_{};
  std::size_t count_ = 0;
};

/// The uninitialised outputs of a matrix of `rows` by `cols`, whose values are rounded to `dtype`.
struct Destination {
  Outputs outputs;
  DType dtype = DType::kFloat32;
  Index rows = 0;
  Index cols = 0;
  QuantizeOptions options;

  [[nodiscard]] CopiesToFill copies() const {
    return {outputs.rowwise ? &*outputs.rowwise : nullptr, outputs.columnwise ? &*outputs.columnwise : nullptr};
  }
};

/// Fills the quantized copies and the row sum from values in memory, whose leading dimensions merge into rows.
inline void fill_from(const Context& ctx, const TensorView& values, const Destination& destination) {
  if (const CopiesToFill copies = destination.copies(); !copies.empty()) {
    backend::quantize(ctx, values, copies, destination.options);
  }
  if (destination.outputs.row_sum) {
    backend::sum_rows(ctx, values, *destination.outputs.row_sum);
  }
}

}  // namespace nybble
