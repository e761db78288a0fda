// Bad arguments that only a C++ caller can give. Each error has its own type and names the argument.
#include <functional>
#include <typeinfo>

#include "support.h"

namespace nybble::test {
namespace {

static_assert(std::is_base_of_v<std::invalid_argument, Error>);
static_assert(std::is_base_of_v<ValueError, ShapeError> && !std::is_base_of_v<ValueError, TypeError>);

template <class Expected>
testing::AssertionResult throws(std::string_view words, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (typeid(error) == typeid(Expected) && std::string_view(error.what()).find(words) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "threw " << typeid(error).name() << ": " << error.what();
  }
  return testing::AssertionFailure() << "threw nothing";
}

class Errors : public testing::Test {
 protected:
  const Tensor x = random_tensor({4, 32});
  const Scheme fp8 = scheme("fp8");
};

TEST_F(Errors, Shapes) {
  EXPECT_TRUE(throws<ShapeError>("9 dimensions", [] { (void)Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}; }));
  EXPECT_TRUE(throws<ShapeError>("[2, -1]", [] { (void)Context{}.empty({2, -1}, DType::kFloat32); }));
  EXPECT_TRUE(throws<ShapeError>("2^56", [] { (void)Context{}.empty({1LL << 40, 1LL << 40}, DType::kUInt8); }));
  EXPECT_TRUE(throws<ShapeError>("index 4", [&] { (void)x[4]; }));
  EXPECT_TRUE(throws<ShapeError>("[32]", [&] { (void)x[0].transposed(); }));
  EXPECT_TRUE(throws<ShapeError>("[32]", [&] { (void)Operand(x[0]).transposed(); }));
  EXPECT_TRUE(throws<ShapeError>("w has shape [32, 4]", [&] { linear({}, x, Operand(x).transposed()); }));
}

TEST_F(Errors, Contexts) {
  constexpr Device kAbsent{Device::Type::kCuda, 99};
  TensorView elsewhere = x;
  elsewhere.device = kAbsent;
  EXPECT_TRUE(throws<ValueError>("threads is -1", [&] { quantize({.threads = -1}, x, fp8); }));
  EXPECT_TRUE(throws<ValueError>("x is on device cuda:99", [&] { quantize({}, elsewhere, fp8); }));
  EXPECT_TRUE(throws<ValueError>("portablest", [] { cpu::set_target("portablest"); }));
}

TEST_F(Errors, QuantizedTensors) {
  QuantizedTensor q = quantize({}, x, fp8);
  EXPECT_TRUE(throws<ShapeError>("buffer has shape", [&] {
    QuantizedTensor::from_buffer(q.buffer(), fp8, {5, 32}, Axis::kRow, DType::kFloat32);
  }));
  EXPECT_TRUE(throws<ValueError>("not in one buffer", [&] { (void)transpose({}, q).buffer(); }));
  q.layout = Layout::kPacked;
  EXPECT_TRUE(throws<ValueError>("q is packed", [&] { dequantize({}, q); }));
  EXPECT_TRUE(throws<ValueError>("w is packed", [&] { linear({}, x, q); }));
}

TEST_F(Errors, DelayedScales) {
  const Tensor one = random_tensor({1});
  const Tensor narrow = random_tensor({1}, DType::kBFloat16);
  const auto cast = [&](const Scheme& chosen, const DelayedScale& delayed) {
    quantize({}, x, chosen, Axis::kRow, {.delayed = delayed});
  };
  EXPECT_TRUE(throws<TypeError>("multiplier is bfloat16", [&] { cast(fp8, {narrow}); }));
  EXPECT_TRUE(throws<ShapeError>("amax has shape [4, 32]", [&] { cast(fp8, {one, x}); }));
  EXPECT_TRUE(throws<ValueError>("delayed scaling needs", [&] { cast(scheme("mxfp8"), {one}); }));
  EXPECT_TRUE(throws<ValueError>("scales are missing", [&] { linear_forward({}, recipe("fp8_delayed"), x, x); }));
}

TEST_F(Errors, Layers) {
  Recipe lopsided = recipe("nvfp4");
  lopsided.input.columnwise.hadamard = false;
  EXPECT_TRUE(throws<ValueError>("weight gradient", [&] { const Linear layer({}, 32, 8, lopsided); }));
  EXPECT_TRUE(throws<ValueError>("mxfp8", [] { recipe("fp7"); }));
  EXPECT_TRUE(throws<ShapeError>("-8", [] { const Linear layer({}, 32, -8, recipe("fp8")); }));

  Linear layer({}, 32, 8, recipe("fp8"));
  const Tensor dy = random_tensor({4, 8});
  EXPECT_TRUE(throws<ValueError>("forward", [&] { layer.backward(dy); }));
  EXPECT_TRUE(throws<ShapeError>("input has shape [4, 8]", [&] { layer.forward(dy); }));
  EXPECT_TRUE(throws<TypeError>("input is uint8", [&] { layer.forward(encode({}, x, Format::kE4M3)); }));
  layer.forward(x);
  EXPECT_TRUE(throws<ShapeError>("grad_output has shape [4, 32]", [&] { layer.backward(x); }));
  EXPECT_NO_THROW(layer.backward(dy));  // the refused call used nothing up
  EXPECT_TRUE(throws<ValueError>("forward", [&] { layer.backward(dy); }));
}

}  // namespace
}  // namespace nybble::test
