// The scalar definitions in numerics/, against facts from outside the library.
#include <bit>
#include <cmath>

#include "nybble/numerics/hadamard.h"
#include "nybble/numerics/random.h"
#include "support.h"
#include "vectors.h"

namespace nybble::test {
namespace {

using namespace numerics;
using Words = std::array<u32, 4>;

Words words_of(Random128 bits) { return {bits.x, bits.y, bits.z, bits.w}; }

// From Random123's kat_vectors. The key's first word is its low half.
TEST(Numerics, PhiloxGivesThePublishedAnswers) {
  EXPECT_EQ(words_of(philox({0, 0, 0, 0}, 0)), (Words{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(words_of(philox({~0U, ~0U, ~0U, ~0U}, ~0ULL)), (Words{0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
  EXPECT_EQ(words_of(philox({0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, 0x299F31D0'A4093822)),
            (Words{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

TEST(Numerics, RoundingBitsCountByRunThenRowThenStream) {
  EXPECT_EQ(words_of(rounding_bits(0x299F31D0'A4093822, 0x03707344, 0x13198A2E'85A308D3, 0x243F6A88)),
            (Words{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

TEST(Numerics, BFloat16MatchesTheVectors) {
  const auto inputs = read_vector<float>("encode", "in.bf16");
  const auto codes = read_vector<u16>("encode", "bf16.codes");
  ASSERT_FALSE(inputs.empty());
  ASSERT_EQ(inputs.size(), codes.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (std::isnan(from_bfloat16(codes[i]))) {
      EXPECT_TRUE(std::isnan(from_bfloat16(to_bfloat16(inputs[i]))));
    } else {
      EXPECT_EQ(to_bfloat16(inputs[i]), codes[i]) << "for " << inputs[i];
    }
  }
}

TEST(Numerics, StochasticRoundingMatchesTheVectors) {
  const auto inputs = read_vector<float>("e2m1_stochastic", "in.x");
  const auto random = read_vector<u8>("e2m1_stochastic", "all.random");
  const auto codes = read_vector<u8>("e2m1_stochastic", "all.codes");
  ASSERT_FALSE(inputs.empty());
  ASSERT_EQ(inputs.size(), random.size());
  ASSERT_EQ(inputs.size(), codes.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    // Transformer Engine drops the sign of a NaN. Here the block's scale is then NaN, so that sign means nothing.
    const float x = std::isnan(inputs[i]) ? std::abs(inputs[i]) : inputs[i];
    EXPECT_EQ(saturate_stochastically(spec(Format::kE2M1), x, random[i]), u32{codes[i]})
        << "for " << x << " with random bits " << int{random[i]};
  }
}

// Sylvester's matrix over 4, with Transformer Engine's signs on its rows.
double hadamard_matrix(unsigned row, unsigned col) {
  constexpr double kSigns[] = {1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1};
  return kSigns[row] * (std::popcount(row & col) % 2 == 0 ? 0.25 : -0.25);
}

TEST(Numerics, HadamardIsAProductWithItsMatrixAndTheInverseWithTheTranspose) {
  constexpr double kTolerance = 4 * 16 * 0x1p-24;  // four roundings of sums below 16
  const Tensor inputs = random_tensor({100, kHadamardRun});
  for (Index i = 0; i < inputs.shape[0]; ++i) {
    const float* x = inputs[i].as<float>();
    std::vector<float> forward(x, x + kHadamardRun);
    std::vector<float> inverse = forward;
    hadamard(forward.data());
    inverse_hadamard(inverse.data());
    for (int j = 0; j < kHadamardRun; ++j) {
      double product = 0;
      double transposed_product = 0;
      for (int k = 0; k < kHadamardRun; ++k) {
        product += x[k] * hadamard_matrix(k, j);
        transposed_product += x[k] * hadamard_matrix(j, k);
      }
      ASSERT_NEAR(forward[j], product, kTolerance);
      ASSERT_NEAR(inverse[j], transposed_product, kTolerance);
    }
  }
}

}  // namespace
}  // namespace nybble::test
