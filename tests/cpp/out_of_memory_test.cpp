// Whichever allocation fails, the call throws, frees what it took and can be made again.
#include "support.h"

namespace nybble::test {
namespace {

class ScarceMemory final : public std::pmr::memory_resource {
 public:
  Index allowed = INT64_MAX;
  Index held = 0;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (allowed-- <= 0) {
      throw std::bad_alloc();
    }
    ++held;
    return default_allocator()->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    --held;
    default_allocator()->deallocate(data, bytes, alignment);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

void expect_survival(const std::function<Bytes(const Context&)>& call) {
  const Bytes expected = call({});
  ScarceMemory memory;
  for (Index allowed = 0;; ++allowed) {
    memory.allowed = allowed;
    try {
      EXPECT_TRUE(same_bytes(call({.allocator = &memory, .threads = 2}), expected));
      EXPECT_GT(allowed, 0);
      return;
    } catch (const std::bad_alloc&) {
      ASSERT_EQ(memory.held, 0) << "after " << allowed << " allocations";
    }
  }
}

TEST(OutOfMemory, InALayersPasses) {
  const Tensor x = random_tensor({200, 160});
  const Tensor dy = random_tensor({200, 96});
  for (const std::string_view name : recipe_names()) {
    SCOPED_TRACE(name);
    expect_survival([&](const Context& ctx) {
      Linear layer(ctx, 160, 96, recipe(name));
      layer.forward(x);
      return bytes_of(layer.backward(dy));
    });
  }
}

TEST(OutOfMemory, InFittingAndInBatchesOfProducts) {
  const Tensor x = random_tensor({3, 100, 128});
  expect_survival([&](const Context& ctx) {
    return bytes_of(transpose(ctx, recode(ctx, x[0], fit(ctx, x[0], scheme("nvfp4"), {.search = true}))));
  });
  expect_survival([&](const Context& ctx) {
    const QuantizedTensor w = quantize(ctx, x, scheme("mxfp4"));
    return bytes_of(dequantize(ctx, matmul_quantized(ctx, x, Operand(w).transposed(), scheme("nvfp4"))));
  });
}

}  // namespace
}  // namespace nybble::test
