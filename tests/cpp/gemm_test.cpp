// Products against double precision, with operands in each orientation that `Operand::transposed` allows.
#include <cmath>

#include "support.h"

namespace nybble::test {
namespace {

/// `a @ w.T` for contiguous float32 matrices, and how far a float32 sum in any order may be from it.
class Reference {
 public:
  Reference(const TensorView& a, const TensorView& w) : shape_{a.shape[0], w.shape[0]} {
    const Index depth = a.shape[1];
    for (Index i = 0; i < shape_.count(); ++i) {
      const float* a_row = a[i / shape_[1]].as<float>();
      const float* w_row = w[i % shape_[1]].as<float>();
      double sum = 0;
      double magnitudes = 0;
      for (Index k = 0; k < depth; ++k) {
        sum += double{a_row[k]} * w_row[k];
        magnitudes += std::abs(double{a_row[k]} * w_row[k]);
      }
      sums_.push_back(sum);
      bounds_.push_back(static_cast<double>(depth + 16) * 0x1p-23 * magnitudes);
    }
  }

  [[nodiscard]] testing::AssertionResult matches(const TensorView& y) const {
    if (y.shape != shape_) {
      return testing::AssertionFailure() << "shape " << y.shape << ", expected " << shape_;
    }
    for (Index i = 0; i < y.count(); ++i) {
      if (!(std::abs(y.as<float>()[i] - sums_[i]) <= bounds_[i])) {
        return testing::AssertionFailure() << "element " << i << " is " << y.as<float>()[i] << ", not " << sums_[i];
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  Shape shape_;
  std::vector<double> sums_;
  std::vector<double> bounds_;
};

class Gemm : public TargetTest {
 protected:
  const Context ctx;
};
NYBBLE_ON_EVERY_TARGET(Gemm);

TEST_P(Gemm, QuantizedOperandsMatchDoubleInEveryOrientation) {
  for (const Shape& size : {Shape{3, 16, 64}, Shape{35, 211, 75}, Shape{19, 21, 2101}}) {
    const Tensor a = random_tensor({size[0], size[2]}, DType::kFloat32, 1);
    const Tensor w = random_tensor({size[1], size[2]}, DType::kFloat32, 2);
    for (const auto& [name, scheme] : every_scheme()) {
      for (const Axis axis : kAxes) {
        SCOPED_TRACE(testing::Message() << name << " by " << name_of(axis) << ", M, N, K = " << size);
        const QuantizedTensor qa = quantize(ctx, a, scheme, axis);
        const QuantizedTensor qw = quantize(ctx, w, scheme, axis);
        if (scheme.hadamard && axis == Axis::kRow && size[2] % 16 != 0) {
          continue;  // the product keeps the rounding errors of the padding, which dequantize drops
        }
        const QuantizedTensor qa_t = transpose(ctx, qa);
        const QuantizedTensor qw_t = transpose(ctx, qw);
        const Reference reference(dequantize(ctx, qa), dequantize(ctx, qw));
        for (const Operand& left : {Operand(qa), Operand(qa_t).transposed()}) {
          for (const Operand& right : {Operand(qw), Operand(qw_t).transposed()}) {
            EXPECT_TRUE(reference.matches(linear(ctx, left, right)))
                << "a transposed: " << left.is_transposed() << ", w transposed: " << right.is_transposed();
          }
        }
      }
    }
  }
}

TEST_P(Gemm, PlainOperandsMatchDoubleInEveryOrientation) {
  const Tensor a = random_tensor({35, 1101}, DType::kFloat32, 1);
  const Tensor w = random_tensor({211, 1101}, DType::kFloat32, 2);
  const Reference reference(a, w);
  for (const Operand& left : {Operand(a), Operand(a.transposed()).transposed()}) {
    for (const Operand& right : {Operand(w), Operand(w.transposed()).transposed()}) {
      EXPECT_TRUE(reference.matches(linear(ctx, left, right)));
    }
  }
}

}  // namespace
}  // namespace nybble::test
