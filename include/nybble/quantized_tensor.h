#pragma once

#include <optional>

#include "nybble/context.h"
#include "nybble/scheme.h"

namespace nybble {

/// The direction in which blocks run. A product needs them along the dimension that it sums over.
enum class Axis : std::uint8_t { kRow, kColumn };

/// How codes and scales lie in memory. A packed matrix is laid out for a GPU's tensor cores: one padded line after
/// another, with scales as cuBLASLt wants them. Only products can read it.
enum class Layout : std::uint8_t { kPlain, kPacked };

/// Float32 values that share out the lines evenly: one for the tensor, or one for each expert, run of lines or line.
struct GlobalScale {
  Tensor values;
  GlobalForm form = GlobalForm::kMultiplier;
};

/// Codes and scales that stand for a tensor of `shape`. Blocks never span two matrices of a stack. A column-wise
/// tensor keeps the orientation of its source, so making one transposes nothing.
struct NYBBLE_API QuantizedTensor {
  Scheme scheme;
  Shape shape;
  DType dtype = DType::kFloat32;  ///< of the source
  Axis axis = Axis::kRow;
  Layout layout = Layout::kPlain;
  /// Row-major codes. FP4 has two a byte, the even column low, and each row starts a new byte. Under a Hadamard
  /// transform the lines are padded to whole runs of 16.
  Tensor data;
  /// Float32 or codes, [leading dimensions..., row blocks, column blocks]; [1, 1] for one scale a tensor.
  Tensor scales;
  std::optional<GlobalScale> global;

  /// Wraps existing codes and scales, which must be contiguous. Throws if they do not fit `scheme` and `shape`.
  static QuantizedTensor from_parts(Tensor data, Tensor scales, const Scheme& scheme, const Shape& shape,
                                    std::optional<GlobalScale> global = {}, Axis axis = Axis::kRow,
                                    DType dtype = DType::kFloat32);

  /// Uninitialised, with all parts in one buffer, each on a multiple of 16 bytes.
  static QuantizedTensor empty(const Context& ctx, const Scheme& scheme, const Shape& shape, Axis axis, DType dtype,
                               Layout layout = Layout::kPlain);

  /// The one buffer of a tensor from `empty` or `quantize`, and the way back from it.
  [[nodiscard]] Tensor buffer() const;
  static QuantizedTensor from_buffer(const Tensor& buffer, const Scheme& scheme, const Shape& shape, Axis axis,
                                     DType dtype, Layout layout = Layout::kPlain);

  [[nodiscard]] Device device() const { return data.device; }
  [[nodiscard]] std::int64_t nbytes() const;
};

/// The two copies that training needs of each matrix. Under a symmetric scheme they share their memory.
struct QuantizedPair {
  QuantizedTensor rowwise;
  QuantizedTensor columnwise;
};

}  // namespace nybble
