#include "nybble/rope.h"

#include <cmath>

#include "support.h"

namespace nybble::test {
namespace {

class Rope : public TargetTest {
 protected:
  const Context ctx;
};
NYBBLE_ON_EVERY_TARGET(Rope);

TEST_P(Rope, WritesItsPartOfAWiderTensorAndNothingElse) {
  constexpr Index kTokens = 3;
  constexpr Index kHalf = 19;
  constexpr Index kChannels = 2 * kHalf + 1;
  constexpr float kUntouched = 77;
  const Tensor x = random_tensor({kTokens, 1, 1, kChannels});
  const Tensor angles = random_tensor({kTokens, 2 * kHalf}, DType::kFloat32, 1);
  std::vector<float> wide(kTokens * 2 * kChannels, kUntouched);
  TensorView out(wide.data(), x.shape);
  out.strides[0] = 2 * kChannels;

  rope(ctx, x, angles, {}, out);

  for (Index token = 0; token < kTokens; ++token) {
    const float* in = x[token].as<float>();
    const float* turn = angles[token].as<float>();
    const float* row = out[token].as<float>();
    for (Index u = 0, v = kHalf; u < kHalf; ++u, ++v) {
      EXPECT_NEAR(row[u], in[u] * std::cos(turn[u]) - in[v] * std::sin(turn[u]), 2e-6);
      EXPECT_NEAR(row[v], in[v] * std::cos(turn[v]) + in[u] * std::sin(turn[v]), 2e-6);
    }
    EXPECT_EQ(row[kChannels - 1], in[kChannels - 1]);
    EXPECT_EQ(std::count(row + kChannels, row + 2 * kChannels, kUntouched), kChannels);
  }
}

TEST(RopeErrors, AreTyped) {
  const Context ctx;
  const Tensor x = random_tensor({3, 1, 2, 8});
  const Tensor angles = random_tensor({3, 8});
  const std::array<std::int32_t, 3> positions = {0, 3, 1};

  EXPECT_THROW(rope(ctx, x, random_tensor({2, 8})), ShapeError);
  EXPECT_THROW(rope(ctx, x, random_tensor({3, 10})), ShapeError);
  EXPECT_THROW(rope(ctx, x, random_tensor({3, 8}, DType::kBFloat16)), TypeError);
  EXPECT_THROW(rope(ctx, x[0], angles), ShapeError);
  EXPECT_THROW(rope(ctx, x, angles, {.positions = positions}), ValueError);
  EXPECT_THROW(rope(ctx, x, angles, {.positions = std::span(positions).first(1)}), ShapeError);
  EXPECT_THROW(rope(ctx, x, angles, {}, random_tensor({3, 1, 2, 6})), ShapeError);
}

}  // namespace
}  // namespace nybble::test
