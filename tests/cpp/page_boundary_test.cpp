// Kernels read whole vectors and whole blocks. A read outside the tensor faults here, because no page lies there.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "support.h"

namespace nybble::test {
namespace {

enum class Edge : std::uint8_t { kStart, kEnd };

/// A copy of a contiguous tensor whose first or last byte touches a page that cannot be read.
Tensor fenced(const TensorView& x, Edge edge = Edge::kEnd) {
  const Index page = sysconf(_SC_PAGESIZE);
  const Index readable = (x.nbytes() + page - 1) / page * page;
  void* mapping = mmap(nullptr, readable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::bad_alloc();
  }
  Tensor copy{x, {mapping, [=](void* start) { munmap(start, readable + 2 * page); }}};
  std::byte* first = static_cast<std::byte*>(mapping) + page;
  EXPECT_EQ(mprotect(first, readable, PROT_READ | PROT_WRITE), 0);
  copy.data = edge == Edge::kStart ? first : first + readable - x.nbytes();
  std::memcpy(copy.data, x.data, x.nbytes());
  return copy;
}

QuantizedTensor fenced(QuantizedTensor q) {
  q.data = fenced(q.data);
  q.scales = fenced(q.scales);
  if (q.global) {
    q.global->values = fenced(q.global->values);
  }
  return q;
}

/// Views that reach the first or the last element of `x`, each in another order.
std::vector<TensorView> views_of(const TensorView& x) {
  const Index rows = x.shape[0];
  const Index cols = x.shape[1];
  TensorView upside_down = slice(x, rows - 1, 0, rows, cols);
  upside_down.strides[0] = -cols;
  TensorView last_row_repeated = upside_down;
  last_row_repeated.strides[0] = 0;
  TensorView every_other_column = slice(x, 0, (cols - 1) % 2, rows, (cols + 1) / 2);
  every_other_column.strides[1] = 2;
  const TensorView right_half = slice(x, 0, cols / 2, rows, cols - cols / 2);
  return {x, x.transposed(), upside_down, last_row_repeated, every_other_column, right_half};
}

// The narrow tall ones have several tiles, of which all but the last few may read on into the rows below.
std::vector<Shape> shapes() {
  return {{1, 1}, {3, 40}, {16, 64}, {33, 129}, {130, 7}, {195, 3}, {257, 1}, {2, 12301}, {20, 96}};
}

class PageBoundary : public TargetTest {
 protected:
  const Context ctx;
};
NYBBLE_ON_EVERY_TARGET(PageBoundary);

TEST_P(PageBoundary, QuantizeStaysInsideItsInput) {
  for (const Shape& shape : shapes()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      const Tensor at_start = fenced(random_tensor(shape, dtype), Edge::kStart);
      const Tensor at_end = fenced(at_start);
      const std::vector<TensorView> first = views_of(at_start);
      const std::vector<TensorView> second = views_of(at_end);
      for (std::size_t i = 0; i < first.size(); ++i) {
        SCOPED_TRACE(testing::Message() << dtype << ", shape " << first[i].shape << ", strides " << first[i].strides);
        EXPECT_TRUE(identical(amax(ctx, first[i]), amax(ctx, second[i])));
        for (const auto& [name, scheme] : every_scheme()) {
          for (const Axis axis : kAxes) {
            EXPECT_TRUE(identical(quantize(ctx, first[i], scheme, axis), quantize(ctx, second[i], scheme, axis)))
                << name << " by " << name_of(axis);
          }
        }
      }
    }
  }
}

TEST_P(PageBoundary, PlainOperationsStayInsideTheirInputs) {
  for (const Shape& shape : shapes()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      SCOPED_TRACE(testing::Message() << dtype << ", shape " << shape);
      const Tensor x = random_tensor(shape, dtype);
      const Tensor bias = random_tensor({shape[0]}, dtype);
      const Tensor y = random_tensor({shape[0], 5}, dtype);
      const Tensor codes = encode(ctx, x, Format::kE4M3);
      EXPECT_TRUE(identical(encode(ctx, fenced(x), Format::kE4M3), codes));
      EXPECT_TRUE(identical(decode(ctx, fenced(codes), Format::kE4M3), decode(ctx, codes, Format::kE4M3)));
      EXPECT_TRUE(identical(sum_rows(ctx, fenced(x), dtype), sum_rows(ctx, x, dtype)));
      EXPECT_TRUE(identical(linear(ctx, fenced(x), fenced(x), {fenced(bias)}), linear(ctx, x, x, {bias})));
      EXPECT_TRUE(identical(linear(ctx, fenced(x).transposed(), fenced(y).transposed()),
                            linear(ctx, x.transposed(), y.transposed())));
    }
  }
}

TEST_P(PageBoundary, AnEpilogueStaysInsideItsTensors) {
  for (const Shape& shape : shapes()) {
    const Tensor a = random_tensor({shape[0], 37});
    const Tensor b = random_tensor({37, shape[1]});
    const Tensor c = random_tensor(shape, DType::kBFloat16);
    const Tensor row = random_tensor({shape[1]});
    const auto run = [&](const auto& place, Precision precision) {
      const std::array kept = {place(a), place(b), place(c), place(c), place(row), place(row), place(row)};
      matmul(ctx, kept[0], kept[1],
             {.alphas = kept[4],
              .c = kept[2],
              .beta = 1,
              .bias = kept[5],
              .precision = precision,
              .out = kept[2],
              .aux = kept[3],
              .bias_grad = kept[6]});
      return std::array{bytes_of(kept[2]), bytes_of(kept[3]), bytes_of(kept[6])};
    };
    for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16x3}) {
      EXPECT_EQ(run([](const Tensor& x) { return fenced(x); }, precision),
                run([](const Tensor& x) { return fenced(x, Edge::kStart); }, precision))
          << shape;
    }
  }
}

TEST_P(PageBoundary, ReadersStayInsideCodesAndScales) {
  for (const Shape& shape : shapes()) {
    const Tensor x = random_tensor(shape);
    for (const auto& [name, scheme] : every_scheme()) {
      for (const Axis axis : kAxes) {
        SCOPED_TRACE(testing::Message() << name << " by " << name_of(axis) << ", shape " << shape);
        const QuantizedTensor q = quantize(ctx, x, scheme, axis);
        const QuantizedTensor at_end = fenced(q);
        EXPECT_TRUE(identical(dequantize(ctx, at_end), dequantize(ctx, q)));
        EXPECT_TRUE(identical(transpose(ctx, at_end), transpose(ctx, q)));
        EXPECT_TRUE(identical(linear(ctx, at_end, at_end), linear(ctx, q, q)));
        if (shape[1] < 1000) {  // the product has the square of the width
          const Operand q_t = Operand(q).transposed();
          const Operand at_end_t = Operand(at_end).transposed();
          EXPECT_TRUE(identical(linear(ctx, at_end_t, at_end_t), linear(ctx, q_t, q_t)));
        }
      }
    }
  }
}

}  // namespace
}  // namespace nybble::test
