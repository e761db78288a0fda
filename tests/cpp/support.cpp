#include "support.h"

#include <random>

namespace nybble::test {
namespace {

Bytes joined(std::initializer_list<std::optional<Tensor>> parts) {
  Bytes all;
  for (const std::optional<Tensor>& part : parts) {
    if (part) {
      all.insert(all.end(), part->as<std::uint8_t>(), part->as<std::uint8_t>() + part->nbytes());
    }
  }
  return all;
}

}  // namespace

std::vector<NamedScheme> every_scheme() {
  std::vector<NamedScheme> all;
  for (const std::string_view name : scheme_names()) {
    all.push_back({std::string(name), scheme(name)});
  }
  const auto variant = [&](const std::string& name, const char* option) -> Scheme& {
    return all.emplace_back(NamedScheme{name + " with " + option, scheme(name)}).scheme;
  };
  variant("nvfp4", "hadamard").hadamard = true;
  variant("nvfp4", "stochastic rounding").rounding = Rounding::kStochastic;
  variant("nvfp4", "row scaling").global_scope = GlobalScope::kRow;
  variant("nvfp4", "4-over-6").four_over_six = FourOverSix::kMse;
  variant("nvfp4", "torchao's rule").rule = ScaleRule::kNvfp4Torchao;
  variant("mxfp8", "square blocks").block = Block::square(32);
  variant("fp8_block", "exact scales").rule = ScaleRule::kExact;
  variant("fp8", "e4m3b15").format = Format::kE4M3B15;
  return all;
}

Tensor random_tensor(const Shape& shape, DType dtype, std::uint64_t seed) {
  const Tensor x = Context{}.empty(shape, dtype);
  std::mt19937_64 random(seed);
  float size = 1;
  for (Index i = 0, count = x.count(); i < count; ++i) {
    const std::uint64_t bits = random();
    if (i % 23 == 0) {
      size = numerics::power_of_two(2 - static_cast<int>(bits >> 61));
    }
    const float value = static_cast<float>(static_cast<std::int32_t>(bits)) * 0x1p-31F * size;
    if (dtype == DType::kBFloat16) {
      x.as<numerics::u16>()[i] = numerics::to_bfloat16(value);
    } else {
      x.as<float>()[i] = value;
    }
  }
  return x;
}

TensorView slice(const TensorView& matrix, Index row, Index col, Index rows, Index cols) {
  TensorView view = matrix;
  view.data = matrix[row][col].data;
  view.shape = {rows, cols};
  return view;
}

Bytes bytes_of(const TensorView& x) { return {x.as<std::uint8_t>(), x.as<std::uint8_t>() + x.nbytes()}; }

Bytes bytes_of(const QuantizedTensor& q) {
  return joined({q.data, q.scales, q.global ? std::optional(q.global->values) : std::nullopt});
}

Bytes bytes_of(const Gradients& gradients) { return joined({gradients.input, gradients.weight, gradients.bias}); }

unsigned code_at(const QuantizedTensor& q, Index row, Index col) {
  const std::uint8_t* line = q.data.as<std::uint8_t>() + row * q.data.shape[1];
  return q.scheme.format == Format::kE2M1 ? (line[col / 2] >> (4 * (col % 2))) & 0xFU : line[col];
}

testing::AssertionResult same_bytes(const Bytes& actual, const Bytes& expected) {
  if (actual == expected) {
    return testing::AssertionSuccess();
  }
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, expected " << expected.size();
  }
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  return testing::AssertionFailure() << "byte " << got - actual.begin() << " of " << actual.size() << " is "
                                     << int{*got} << ", expected " << int{*wanted};
}

}  // namespace nybble::test
