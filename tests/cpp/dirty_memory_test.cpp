// No result depends on what its buffers held before, or on the number of threads, and nothing is written outside them.
#include <cstring>
#include <functional>

#include "support.h"

namespace nybble::test {
namespace {

/// Fills each block and a guard on either side with one byte, and checks the guards when the block comes back.
class DirtyAllocator final : public std::pmr::memory_resource {
 public:
  explicit DirtyAllocator(std::uint8_t fill) : fill_(fill) {}
  ~DirtyAllocator() override {
    EXPECT_GT(allocated_, 0);
    EXPECT_EQ(freed_, allocated_);
  }

 private:
  static constexpr std::size_t kGuard = 1024;

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    void* block = std::pmr::new_delete_resource()->allocate(bytes + 2 * kGuard, alignment);
    std::memset(block, fill_, bytes + 2 * kGuard);
    ++allocated_;
    return static_cast<std::uint8_t*>(block) + kGuard;
  }

  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    std::uint8_t* before = static_cast<std::uint8_t*>(data) - kGuard;
    std::uint8_t* after = before + kGuard + bytes;
    const Bytes guard(kGuard, fill_);
    EXPECT_TRUE(same_bytes({before, before + kGuard}, guard)) << "before a block of " << bytes << " bytes";
    EXPECT_TRUE(same_bytes({after, after + kGuard}, guard)) << "after a block of " << bytes << " bytes";
    ++freed_;
    std::pmr::new_delete_resource()->deallocate(before, bytes + 2 * kGuard, alignment);
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::uint8_t fill_;
  int allocated_ = 0;
  int freed_ = 0;
};

using Results = std::vector<Bytes>;

void expect_always_the_same(const std::function<Results(const Context&)>& compute) {
  Results expected;
  for (const int threads : kThreadCounts) {
    for (const std::uint8_t fill : {0x00, 0x7F, 0xFF}) {
      SCOPED_TRACE(testing::Message() << threads << " threads, memory filled with " << int{fill});
      DirtyAllocator allocator(fill);
      const Results results = compute({.allocator = &allocator, .threads = threads});
      if (expected.empty()) {
        expected = results;
      }
      for (std::size_t i = 0; i < results.size(); ++i) {
        ASSERT_TRUE(same_bytes(results[i], expected[i])) << "in result " << i;
      }
    }
  }
}

class DirtyMemory : public TargetTest {};
NYBBLE_ON_EVERY_TARGET(DirtyMemory);

TEST_P(DirtyMemory, QuantizeTransposeAndDequantize) {
  const std::vector<Tensor> inputs = {random_tensor({32, 256}), random_tensor({1, 1}), random_tensor({3, 17, 41}),
                                      random_tensor({261, 1043}, DType::kBFloat16)};  // work for five threads
  for (const NamedScheme& each : every_scheme()) {
    for (const Tensor& x : inputs) {
      SCOPED_TRACE(testing::Message() << each.name << ", shape " << x.shape);
      expect_always_the_same([&](const Context& ctx) {
        const QuantizedPair pair = quantize_both(ctx, x, each.scheme, each.scheme);
        Results results{bytes_of(quantize(ctx, x.transposed(), each.scheme))};
        for (const QuantizedTensor& q : {pair.rowwise, pair.columnwise}) {
          results.push_back(bytes_of(q));
          results.push_back(bytes_of(transpose(ctx, q)));
          results.push_back(bytes_of(dequantize(ctx, q, x.dtype)));
        }
        return results;
      });
    }
  }
}

struct Product {
  Index m, n, k;
};

// The second has several strips of w, and the third several panels of depth.
constexpr Product kProducts[] = {{3, 16, 64}, {67, 211, 75}, {37, 53, 2101}};

TEST_P(DirtyMemory, QuantizedGemm) {
  for (const Product& size : kProducts) {
    const Tensor a = random_tensor({size.m, size.k}, DType::kBFloat16, 1);
    const Tensor w = random_tensor({size.n, size.k}, DType::kFloat32, 2);
    const Tensor bias = random_tensor({size.n});
    for (const NamedScheme& each : every_scheme()) {
      SCOPED_TRACE(testing::Message() << each.name << ", a " << a.shape << ", w " << w.shape);
      expect_always_the_same([&](const Context& ctx) {
        const QuantizedTensor qa = quantize(ctx, a, each.scheme);
        const QuantizedTensor qw = quantize(ctx, w, each.scheme);
        const QuantizedTensor qa_t = transpose(ctx, qa);
        const QuantizedTensor qw_t = transpose(ctx, qw);
        return Results{bytes_of(linear(ctx, qa, qw, {.bias = bias})), bytes_of(linear(ctx, a, qw)),
                       bytes_of(linear(ctx, Operand(qa_t).transposed(), Operand(qw_t).transposed()))};
      });
    }
  }
}

TEST_P(DirtyMemory, PlainGemm) {
  for (const Product& size : kProducts) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      const Tensor a = random_tensor({size.m, size.k}, dtype, 1);
      const Tensor w = random_tensor({size.n, size.k}, dtype, 2);
      const Tensor w_t = random_tensor({size.k, size.n}, dtype, 3);
      SCOPED_TRACE(testing::Message() << dtype << ", a " << a.shape << ", w " << w.shape);
      expect_always_the_same([&](const Context& ctx) {
        return Results{bytes_of(linear(ctx, a, w)), bytes_of(linear(ctx, a, Operand(w_t).transposed()))};
      });
    }
  }
}

TEST_P(DirtyMemory, ForwardAndBackward) {
  for (const std::string_view name : recipe_names()) {
    for (const Product& size : {kProducts[0], Product{133, 77, 203}}) {
      const Tensor x = random_tensor({size.m, size.k}, DType::kBFloat16, 1);
      const Tensor dy = random_tensor({size.m, size.n}, DType::kBFloat16, 2);
      SCOPED_TRACE(testing::Message() << name << ", input " << x.shape);
      expect_always_the_same([&](const Context& ctx) {
        Linear layer(ctx, size.k, size.n, recipe(name));
        Results results;
        for (int step = 0; step < 2; ++step) {  // the second uses the delayed scales of the first
          results.push_back(bytes_of(layer.forward(x)));
          results.push_back(bytes_of(layer.backward(dy)));
        }
        return results;
      });
    }
  }
}

TEST_P(DirtyMemory, GroupsThatUsePartOfABuffer) {
  const std::array<Index, 3> tokens = {3, 0, 17};
  const Tensor x = random_tensor({32, 64}, DType::kBFloat16, 1);
  const Tensor dy = random_tensor({32, 16}, DType::kBFloat16, 2);
  const Tensor stack = random_tensor({3, 16, 64}, DType::kBFloat16, 3);
  const std::array weights = {stack[0], stack[1], stack[2]};
  for (const char* name : {"fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"}) {
    SCOPED_TRACE(name);
    expect_always_the_same([&](const Context& ctx) {
      const auto forward = grouped_linear_forward(ctx, recipe(name), slice(x, 0, 0, 20, 64), tokens, weights);
      const auto backward =
          grouped_linear_backward(ctx, recipe(name), slice(dy, 0, 0, 20, 16), tokens, forward.saved,
                                  {.bias_dtype = dy.dtype, .weight_gradients = WeightGradients::kStacked});
      return Results{bytes_of(forward.output), bytes_of(backward.input.value()), bytes_of(backward.weights.at(0)),
                     bytes_of(backward.biases.at(1))};
    });
  }
}

TEST_P(DirtyMemory, MatmulUnderEverySolution) {
  const Scheme mxfp8 = scheme("mxfp8");
  const std::vector<Index> sizes = {0, 3, 40, 0, 17, 1, 9, 64, 5, 20, 11, 30};
  const Tensor a = random_tensor({200, 300}, DType::kBFloat16);
  const Tensor w = random_tensor({std::ssize(sizes), 150, 300}, DType::kBFloat16);
  const QuantizedTensor packed = quantize({}, w, scheme("nvfp4"));
  expect_always_the_same([&](const Context& ctx) {
    const Tensor bias_grad = ctx.empty({150}, DType::kFloat32);
    Results results;
    for (const char* solution : {"", "blocked,strip=16,block=16,runs=3", "stream_a,strip=32", "stream_b,block=32"}) {
      MatmulOptions options{.activation = Activation::kGelu, .bias_grad = bias_grad, .solution = solution};
      results.push_back(bytes_of(matmul_quantized(ctx, a, w[1].transposed(), mxfp8, options)));
      options.group_sizes = sizes;
      results.push_back(bytes_of(matmul_quantized(ctx, a, Operand(packed).transposed(), mxfp8, options)));
      results.push_back(bytes_of(bias_grad));
      results.push_back(bytes_of(matmul(ctx, a, w.transposed(), options)));
    }
    return results;
  });
}

}  // namespace
}  // namespace nybble::test
