// Inputs, tables and comparisons that the tests share.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "nybble/nybble.h"

namespace nybble::test {

using Index = std::int64_t;
using Bytes = std::vector<std::uint8_t>;

inline constexpr std::array kThreadCounts = {1, 2, 5};
inline constexpr std::array kAxes = {Axis::kRow, Axis::kColumn};

/// Runs a test once on each instruction set that this processor has. Derive a suite, then NYBBLE_ON_EVERY_TARGET it.
class TargetTest : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override { cpu::set_target(GetParam()); }
  void TearDown() override { cpu::set_target(previous_); }

 private:
  std::string_view previous_ = cpu::target();
};

#define NYBBLE_ON_EVERY_TARGET(Suite)                                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(::nybble::cpu::targets()), \
                           [](const auto& target) { return std::string(target.param); })

struct NamedScheme {
  std::string name;
  Scheme scheme;
};

/// The named schemes, and one for each option that has a code path of its own.
std::vector<NamedScheme> every_scheme();

/// Float32 or bfloat16 values below 4 in magnitude. Their size changes every few elements, so scales differ.
Tensor random_tensor(const Shape& shape, DType dtype = DType::kFloat32, std::uint64_t seed = 0);

/// A rectangle of a matrix, in the same memory.
TensorView slice(const TensorView& matrix, Index row, Index col, Index rows, Index cols);

/// The bytes of a contiguous tensor; or the codes, scales and global scale of a quantized one.
Bytes bytes_of(const TensorView& x);
Bytes bytes_of(const QuantizedTensor& q);
Bytes bytes_of(const Gradients& gradients);

/// The code of one element of a matrix.
unsigned code_at(const QuantizedTensor& q, Index row, Index col);

/// Reports the first difference, where EXPECT_EQ would print only the first few bytes.
testing::AssertionResult same_bytes(const Bytes& actual, const Bytes& expected);

template <class T>
testing::AssertionResult identical(const T& actual, const T& expected) {
  return same_bytes(bytes_of(actual), bytes_of(expected));
}

}  // namespace nybble::test
