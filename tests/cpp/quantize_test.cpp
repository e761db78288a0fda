// Each fast path of the quantizer gives the codes of the plain one.
#include <bit>

#include "nybble/numerics/random.h"
#include "support.h"

namespace nybble::test {
namespace {

class Quantize : public TargetTest {};
NYBBLE_ON_EVERY_TARGET(Quantize);

/// For a matrix with E8M0 scales, whose multipliers can be read back exactly.
testing::AssertionResult rounded_as_defined(const QuantizedTensor& q, const TensorView& x, std::uint64_t seed) {
  const numerics::FormatSpec format = numerics::spec(q.scheme.format);
  const Index block_rows = q.axis == Axis::kRow ? 1 : q.scheme.block.along;
  const Index block_cols = q.axis == Axis::kRow ? q.scheme.block.along : 1;
  std::array<std::uint8_t, numerics::kElementsPerDraw> random{};
  for (Index row = 0; row < x.shape[0]; ++row) {
    const auto* scales = q.scales[row / block_rows].as<std::uint8_t>();
    const TensorView line = x[row];
    for (Index col = 0; col < x.shape[1]; ++col) {
      if (col % 16 == 0) {
        const auto stream = static_cast<numerics::u32>(q.axis);
        random = std::bit_cast<decltype(random)>(numerics::rounding_bits(seed, stream, row, col / 16));
      }
      const float value =
          x.dtype == DType::kFloat32 ? line.as<float>()[col] : numerics::from_bfloat16(line.as<numerics::u16>()[col]);
      const float scaled = value / numerics::decode_e8m0(scales[col / block_cols]);
      const unsigned expected = numerics::saturate_stochastically(format, scaled, random[col % 16]);
      if (code_at(q, row, col) != expected) {
        return testing::AssertionFailure() << "[" << row << ", " << col << "], scaled to " << scaled << ", has code "
                                           << code_at(q, row, col) << ", expected " << expected;
      }
    }
  }
  return testing::AssertionSuccess();
}

TEST_P(Quantize, StochasticCodesFollowTheScalarDefinition) {
  constexpr std::uint64_t kSeed = 0x01234567'89ABCDEF;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const Shape& shape : {Shape{70, 1601}, Shape{2, 12403}}) {  // each is wider than its tiles on one axis
      const Tensor x = random_tensor(shape, dtype);
      for (const Format format : {Format::kE2M1, Format::kE2M3, Format::kE4M3, Format::kE5M2Fnuz, Format::kInt8}) {
        Scheme stochastic = scheme("mxfp4");
        stochastic.format = format;
        stochastic.rule = ScaleRule::kFloor;  // so that some values saturate
        stochastic.rounding = Rounding::kStochastic;
        const QuantizedPair pair = quantize_both({}, x, stochastic, stochastic, {.seed = kSeed});
        for (const QuantizedTensor& q : {pair.rowwise, pair.columnwise}) {
          SCOPED_TRACE(testing::Message() << dtype << shape << " to " << name_of(format) << " by " << name_of(q.axis));
          EXPECT_TRUE(rounded_as_defined(q, x, kSeed));
          for (const int threads : kThreadCounts) {
            EXPECT_TRUE(identical(quantize({.threads = threads}, x, stochastic, q.axis, {.seed = kSeed}), q));
          }
        }
      }
    }
  }
}

// Rounding turns on a value's last bits only next to a multiple of 2^-9, where random values hardly ever fall.
TEST_P(Quantize, E2M1CodesFollowTheScalarDefinitionAtEveryBoundary) {
  constexpr std::uint64_t kSeed = 5;
  constexpr Index kCols = 1024;  // copies of a value, so that some draw the byte that puts it on the boundary
  std::vector<float> values;
  for (int step = 1; step <= 7 * 512; step += step < 300 ? 7 : (step % 128 == 0 ? 128 : 128 - step % 128)) {
    for (const int ulps : {-64, -9, -8, -5, -4, -3, -2, -1, 0, 1}) {
      const float value = numerics::from_bits(numerics::to_bits(static_cast<float>(step) / 512) + ulps);
      for (Index col = 0; col < kCols; ++col) {
        values.push_back(col % 32 == 0 ? 4 : (col % 3 == 0 ? -value : value));  // 4 makes each scale 1
      }
    }
  }
  const TensorView x(values.data(), {std::ssize(values) / kCols, kCols});
  Scheme chosen = scheme("mxfp4");
  chosen.rule = ScaleRule::kFloor;

  const QuantizedTensor nearest = quantize({}, x, chosen);
  for (Index i = 0; i < std::ssize(values); i += i % kCols < 5 ? 1 : kCols - 5) {
    ASSERT_EQ(code_at(nearest, i / kCols, i % kCols), numerics::saturate(numerics::spec(Format::kE2M1), values[i]))
        << values[i];
  }
  chosen.rounding = Rounding::kStochastic;
  EXPECT_TRUE(rounded_as_defined(quantize({}, x, chosen, Axis::kRow, {.seed = kSeed}), x, kSeed));
}

// From 12 Mi elements on, codes are written past the cache, in whole cache lines. A ragged width starts every row at
// another place in its line.
TEST_P(Quantize, ATensorLargerThanTheCacheHasTheCodesOfItsSlices) {
  constexpr Index kRows = 3077;
  constexpr Index kCols = 4133;
  constexpr Index kSliceRows = 1024;
  static_assert(kRows * kCols > 12 << 20);
  const Tensor x = random_tensor({kRows, kCols}, DType::kBFloat16);
  for (Index row = 0; row < kRows; row += kSliceRows) {
    *x[row].as<numerics::u16>() = numerics::to_bfloat16(5);  // gives every slice the amax of the whole
  }
  for (const char* name : {"fp8", "mxfp8", "fp8_block2d", "mxfp4", "nvfp4", "nvfp4_2d"}) {
    const Scheme chosen = scheme(name);
    const QuantizedPair pair = quantize_both({}, x, chosen, chosen);
    for (const QuantizedTensor& whole : {pair.rowwise, pair.columnwise}) {
      SCOPED_TRACE(testing::Message() << name << " by " << name_of(whole.axis));
      EXPECT_TRUE(identical(quantize({.threads = 5}, x, chosen, whole.axis), whole));
      const Index block_rows = whole.axis == Axis::kRow ? chosen.block.across : chosen.block.along;
      for (Index row = 0; row < kRows; row += kSliceRows) {
        const Index rows = std::min(kSliceRows, kRows - row);
        const QuantizedTensor part = quantize({}, slice(x, row, 0, rows, kCols), chosen, whole.axis);
        const Index scale_row = block_rows == Block::kWhole ? 0 : row / block_rows;
        const TensorView scales = slice(whole.scales, scale_row, 0, part.scales.shape[0], part.scales.shape[1]);
        EXPECT_TRUE(identical<TensorView>(slice(whole.data, row, 0, rows, part.data.shape[1]), part.data)) << row;
        EXPECT_TRUE(identical<TensorView>(scales, part.scales)) << row;
      }
    }
  }
}

/// Rows of 32: one value that sets the scale, then 31 that are no larger. Each finite bfloat16 value comes under scales
/// from its own up to those that flush it to zero in every format.
std::vector<numerics::u16> every_bfloat16_under_every_scale() {
  constexpr int kLargest = 0x7F7F;
  constexpr int kBinade = 0x80;
  std::vector<numerics::u16> bits;
  for (int binades = 0; binades <= 36; ++binades) {
    for (const int sign : {0, 0x8000}) {
      for (int first = 0; first <= kLargest; first += 31) {
        bits.push_back(std::min(first + 30 + binades * kBinade, kLargest));
        for (int i = 0; i < 31; ++i) {
          bits.push_back(sign | std::min(first + i, kLargest));
        }
      }
    }
  }
  return bits;
}

// Under a power-of-two scale the quantizer rounds bfloat16 without widening it.
TEST_P(Quantize, BFloat16GivesTheCodesOfTheSameValuesInFloat32) {
  const std::vector<numerics::u16> bits = every_bfloat16_under_every_scale();
  std::vector<float> values(bits.size());
  std::ranges::transform(bits, values.begin(), [](numerics::u16 x) { return numerics::from_bfloat16(x); });
  const Shape shape{std::ssize(bits) / 32, 32};
  const TensorView narrow(bits.data(), DType::kBFloat16, shape);
  const TensorView wide(values.data(), shape);

  for (const std::string_view name : names<Format>()) {
    const auto format = parse<Format>("format", name);
    if (format == Format::kE8M0) {
      continue;
    }
    for (const ScaleRule rule : {ScaleRule::kPow2, ScaleRule::kUp, ScaleRule::kFloor, ScaleRule::kEven}) {
      SCOPED_TRACE(testing::Message() << name_of(format) << " under rule " << name_of(rule));
      const auto scale_format = rule == ScaleRule::kPow2 ? std::nullopt : std::optional(Format::kE8M0);
      const Scheme chosen{.format = format, .block = Block::run(32), .scale_format = scale_format, .rule = rule};
      const QuantizedTensor expected = quantize({}, wide, chosen);
      EXPECT_TRUE(identical(quantize({}, narrow, chosen), expected));
      if (rule == ScaleRule::kUp) {
        EXPECT_TRUE(identical(transpose({}, quantize({}, narrow.transposed(), chosen, Axis::kColumn)), expected));
      }
    }
  }
}

}  // namespace
}  // namespace nybble::test
