#include "nybble/jit.h"

#include <gtest/gtest.h>

#include "nybble/numerics/scalars.h"
#include "nybble/quantize.h"

namespace nybble {
namespace {

constexpr const char* kSource = R"(
#include <cooperative_groups.h>
__global__ void shares(nybble::View<float> out, nybble::QuantizedView q, float* total, float factor) {
  const float value = q.load(blockIdx.x, threadIdx.x);
  atomicAdd(total, value);
  cooperative_groups::this_grid().sync();
  out(blockIdx.x, threadIdx.x) = factor * value / *total;
})";

TEST(Jit, ACooperativeKernelReadsAQuantizedTensor) {
  const std::vector<float> values(120, 3.0F);
  std::vector<float> shares(values.size());
  float total = 0;
  const QuantizedTensor q = quantize({}, {values.data(), {3, 40}}, scheme("mxfp4"));
  const TensorView out(shares.data(), {3, 40});
  const TensorView sum(&total, {1});
  const jit::Kernel kernel = jit::compile(kSource, {.arch = "cpu"})["shares"];

  kernel.launch({}, {.grid = {3}, .block = {40}, .cooperative = true}, {out, q, sum, 120});

  EXPECT_EQ(shares, std::vector<float>(120, 1.0F));
  EXPECT_THROW(kernel.launch({}, {.grid = {3}, .block = {40}}, {out, q, sum, 1}), ValueError);
  EXPECT_THROW(kernel.launch({}, {}, {q, out, sum, 1}), TypeError);
}

TEST(Jit, ScalarsRoundOnceInHostCode) {
  EXPECT_EQ((bf16(256) + bf16(1)).bits, bf16(256).bits);
  EXPECT_EQ(bf16(256) + 1.0F, 257.0F);
  EXPECT_EQ(E4M3(1000).bits, 0x7E);
  EXPECT_EQ(sqrt(E2M1(6)), 2.0F);
  EXPECT_TRUE(isnan(max(bf16(1), bf16(0) / bf16(0))));
}

}  // namespace
}  // namespace nybble
