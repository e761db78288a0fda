// Fused operations stay inside every tensor, and what their memory held before changes no bit.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "nybble/activation.h"
#include "nybble/norm.h"
#include "support.h"

namespace nybble::test {
namespace {

/// Each block is full of NaN, and ends as close to a page that faults as its alignment allows.
class CliffAllocator final : public std::pmr::memory_resource {
 public:
  Tensor copy_of(const TensorView& x) {
    const auto bytes = static_cast<std::size_t>(x.nbytes());
    Tensor copy{x, {allocate(bytes, 1), [this, bytes](void* data) { deallocate(data, bytes, 1); }}};
    copy.data = std::memcpy(copy.owner.get(), x.data, bytes);
    return copy;
  }

 private:
  static std::size_t multiple(std::size_t size, std::size_t step) { return (size + step - 1) / step * step; }

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    const std::size_t usable = multiple(bytes, page_);
    void* mapping = mmap(nullptr, usable + page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    return static_cast<std::byte*>(std::memset(mapping, 0xFF, usable)) + usable - multiple(bytes, alignment);
  }

  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    const std::size_t usable = multiple(bytes, page_);
    munmap(static_cast<std::byte*>(data) + multiple(bytes, alignment) - usable, usable + page_);
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::size_t page_ = sysconf(_SC_PAGESIZE);
};

struct Inputs {
  Tensor x;
  Tensor grad;
  Tensor gate_grad;
  Tensor weight;
};

template <class... Parts>
void append(Bytes& all, const std::optional<Parts>&... parts) {
  for (const Bytes& bytes : {parts ? bytes_of(*parts) : Bytes{}...}) {
    all.insert(all.end(), bytes.begin(), bytes.end());
  }
}

Bytes every_result(const Context& ctx, const Inputs& in, const OutputRequest& request) {
  const Nonlinearity swiglu{Activation::kSilu, true};
  const Norm norm{.weight = in.weight, .bias = in.weight};
  const NormResult normalized = norm_forward(ctx, in.x, norm, request);
  Bytes all = bytes_of(normalized.statistics);
  for (const Outputs& outputs :
       {normalized.outputs, make_outputs(ctx, in.x, request), activation_forward(ctx, in.x, swiglu, request),
        activation_backward(ctx, in.gate_grad, in.x, swiglu, request),
        activation_backward(ctx, in.grad, in.x, {Activation::kGelu}, request)}) {
    append(all, outputs.plain, outputs.rowwise, outputs.columnwise, outputs.row_sum);
  }
  const NormGradients gradients = norm_backward(ctx, in.grad, in.x, normalized.statistics, norm,
                                                {in.grad, in.x, std::nullopt, DType::kFloat32, in.x.dtype});
  append(all, std::optional(gradients.input), gradients.weight, gradients.bias);
  return all;
}

class Fused : public TargetTest {};
NYBBLE_ON_EVERY_TARGET(Fused);

TEST_P(Fused, NeitherDirtyMemoryNorThreadsChangeABitAndNoAccessStrays) {
  std::vector<OutputRequest> requests = {{}};
  for (const auto& [name, scheme] : every_scheme()) {
    requests.push_back({.plain = false, .rowwise = scheme});
    requests.push_back(
        {.plain = requests.size() % 4 == 0, .rowwise = scheme, .columnwise = scheme, .row_sum = DType::kFloat32});
  }
  CliffAllocator cliffs;
  for (const Shape& shape : std::vector<Shape>{{1, 2}, {5, 100}, {131, 256}, {6, 4202}}) {
    const DType dtype = shape[0] == 5 ? DType::kFloat32 : DType::kBFloat16;
    const Inputs inputs{random_tensor(shape, dtype, 1), random_tensor(shape, dtype, 2),
                        random_tensor({shape[0], shape[1] / 2}, dtype, 3), random_tensor({shape[1]}, dtype, 4)};
    const Inputs at_the_edge{cliffs.copy_of(inputs.x), cliffs.copy_of(inputs.grad), cliffs.copy_of(inputs.gate_grad),
                             cliffs.copy_of(inputs.weight)};
    for (std::size_t i = 0; i < requests.size(); ++i) {
      EXPECT_TRUE(same_bytes(every_result({.allocator = &cliffs, .threads = 2}, at_the_edge, requests[i]),
                             every_result({.threads = 1}, inputs, requests[i])))
          << "shape " << shape << ", request " << i;
    }
  }
}

}  // namespace
}  // namespace nybble::test
