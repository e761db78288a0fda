#include <cstring>

#include "nybble/transfer.h"
#include "support.h"

namespace nybble::test {
namespace {

/// Copies a stack of two matrices whose last element is the buffer's last, so that a sanitizer sees any read past it.
void expect_copied(DType dtype, Index rows, Index cols, Index row_stride, Index col_stride) {
  const Index size = size_of(dtype);
  const Index extent = (rows - 1) * row_stride + (cols - 1) * col_stride + 1;
  Bytes bytes(2 * extent * size);
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<std::uint8_t>(i * 2654435761U >> 11);
  }
  TensorView x(bytes.data(), dtype, {2, rows, cols});
  x.strides = {extent, row_stride, col_stride};

  const Tensor out = to_host({}, x);

  for (Index i = 0; i < x.count(); ++i) {
    const Index source = i / (rows * cols) * extent + i / cols % rows * row_stride + i % cols * col_stride;
    ASSERT_EQ(std::memcmp(out.as<std::uint8_t>() + i * size, &bytes[source * size], size), 0)
        << "element " << i << " of " << rows << " x " << cols;
  }
}

class Copy : public TargetTest {};
NYBBLE_ON_EVERY_TARGET(Copy);

TEST_P(Copy, KeepsEveryBitUnderAnyStrides) {
  for (const DType dtype : {DType::kUInt8, DType::kFloat16, DType::kFloat32}) {
    for (const auto& [rows, cols] : {std::pair{1, 1}, {3, 70}, {16, 64}, {17, 5}, {131, 259}, {2, 17000}}) {
      expect_copied(dtype, rows, cols, 1, rows + 2);
      expect_copied(dtype, rows, cols, cols + 1, 1);
      expect_copied(dtype, rows, cols, 0, 3);
    }
  }
}

}  // namespace
}  // namespace nybble::test
