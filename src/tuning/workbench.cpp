#include "tuning/workbench.h"

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "nybble/transfer.h"
#include "ops/common.h"

namespace nybble::tuning {
namespace {

constexpr float kAlpha = 0.75F;
constexpr float kBeta = 0.5F;

double real(Index x) { return static_cast<double>(x); }

/// Element `index` of a contiguous tensor on the host.
double value_at(const TensorView& x, Index index) {
  if (x.dtype == DType::kFloat32) {
    return x.as<float>()[index];
  }
  const numerics::u16 bits = x.as<numerics::u16>()[index];
  return x.dtype == DType::kBFloat16 ? numerics::from_bfloat16(bits) : numerics::decode(numerics::float16_spec(), bits);
}

/// A prime number of normal values, over and over, since drawing gigabytes would take longer than timing them.
Tensor random_tensor(const Context& ctx, const Shape& shape, DType dtype, float deviation, unsigned seed) {
  const Tensor x = Context{}.empty(shape, dtype);
  const Index drawn = std::min<Index>(x.count(), 32749);
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  for (Index i = 0; i < drawn; ++i) {
    const float value = normal(random);
    if (dtype == DType::kFloat32) {
      x.as<float>()[i] = value;
    } else {
      x.as<numerics::u16>()[i] = dtype == DType::kBFloat16 ? numerics::to_bfloat16(value)
                                                           : numerics::encode(numerics::float16_spec(), value, false);
    }
  }
  for (Index i = drawn; i < x.count(); i += drawn) {
    std::memcpy(x.as<std::byte>() + i * size_of(dtype), x.data, std::min(drawn, x.count() - i) * size_of(dtype));
  }
  return ctx.device.type == Device::Type::kCpu ? x : to_device(ctx, x);
}

void check_problem(const Context& ctx, const GemmProblem& p) {
  if (ctx.device.type != p.device) {
    throw ValueError("bench: the problem is for another kind of device than ", ctx.device);
  }
  for (const std::optional<DType> dtype :
       {std::optional(p.a.dtype), std::optional(p.b.dtype), std::optional(p.out_dtype), p.c, p.bias, p.aux}) {
    check_floating("bench", "a dtype of the problem", dtype.value_or(DType::kFloat32));
  }
  if (p.batch < 1 || (p.groups != 0 && p.batch != 1)) {
    throw ValueError("bench: batch is ", p.batch, ", expected at least 1, and just 1 with groups");
  }
  const double matrices = real(std::max(p.batch, p.groups));
  const double outputs = real(p.batch) * real(p.m) * real(p.n);
  const double bytes = 6 * real(p.k) * (real(p.batch) * real(p.m) + matrices * real(p.n)) +
                       (p.c || p.aux ? 24 : 12) * outputs + 2000 * matrices;
  if (const double memory = real(sysconf(_SC_PHYS_PAGES)) * real(sysconf(_SC_PAGESIZE)); bytes > memory) {
    throw ValueError("bench: the problem needs about ", bytes / 1e9, " GB, but this machine has ", memory / 1e9);
  }
}

/// Uneven, as a router's are.
std::vector<Index> random_sizes(Index rows, Index groups) {
  std::mt19937 random(groups);
  std::vector<double> ends(groups);
  std::ranges::generate(ends, [&] { return 1.0 + static_cast<double>(random() % 1024); });
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Index> sizes(groups);
  std::ranges::transform(ends, sizes.begin(), [&](double end) { return std::llround(end / ends.back() * real(rows)); });
  std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  return sizes;
}

Shape batch_of(const GemmProblem& p, Index rows, Index cols) {
  return p.batch == 1 ? Shape{rows, cols} : Shape{p.batch, rows, cols};
}

}  // namespace

Operand Workbench::Input::operand() const {
  const Operand stored = quantized ? Operand(*quantized) : Operand(plain);
  return transposed ? stored.transposed() : stored;
}

Workbench::Workbench(const Context& ctx, const GemmProblem& problem, Index rotating_bytes)
    : ctx_(ctx), problem_(problem) {
  constexpr Index kMostCopies = 64;
  const GemmProblem& p = problem;
  check_problem(ctx, p);
  ctx_.threads = p.threads != 0 ? p.threads : ctx.threads;
  a_ = make_input(p.a, batch_of(p, p.m, p.k), false);
  const Shape b_shape = p.groups != 0 ? Shape{p.groups, p.k, p.n} : batch_of(p, p.k, p.n);
  Index bytes = 0;
  do {
    const Input& b = bs_.emplace_back(make_input(p.b, b_shape, true));
    bytes = b.quantized ? b.quantized->nbytes() : b.plain.nbytes();
  } while (std::ssize(bs_) * bytes < rotating_bytes && std::ssize(bs_) < kMostCopies);
  make_epilogue();
  take_samples();
}

Workbench::Input Workbench::make_input(const OperandType& type, Shape shape, bool is_b) const {
  if (type.transposed) {
    std::swap(shape[-1], shape[-2]);
  }
  // Products then have a deviation of 1, where activations bend.
  const float deviation = is_b ? 1 / std::sqrt(static_cast<float>(std::max<Index>(problem_.k, 1))) : 1;
  Input input{random_tensor(ctx_, shape, type.scheme ? DType::kBFloat16 : type.dtype, deviation, is_b ? 2 : 1),
              std::nullopt, type.transposed};
  if (type.scheme) {
    const bool by_rows = (type.transposed == is_b) == type.blocks_follow_sum;
    input.quantized = quantize(ctx_, std::exchange(input.plain, {}), *type.scheme, by_rows ? Axis::kRow : Axis::kColumn,
                               {.for_gemm = type.packed && problem_.groups == 0 && problem_.batch == 1});
  }
  return input;
}

void Workbench::make_epilogue() {
  const GemmProblem& p = problem_;
  const Shape shape = batch_of(p, p.m, p.n);
  const auto make = [&](std::optional<DType> dtype, const Shape& size) -> std::optional<TensorView> {
    if (!dtype) {
      return std::nullopt;
    }
    return kept_.emplace_back(random_tensor(ctx_, size, *dtype, 1, 3 + kept_.size()));
  };
  const auto float32_if = [](bool wanted) { return wanted ? std::optional(DType::kFloat32) : std::nullopt; };
  options_ = {.alpha = p.alpha ? kAlpha : 1,
              .c = make(p.c, shape),
              .beta = p.c ? kBeta : 0,
              .bias = make(p.bias, {p.n}),
              .activation = p.activation,
              .precision = p.precision == Precision::kFloat32 ? std::nullopt : std::optional(p.precision),
              .out = make(p.out_scheme ? std::nullopt : std::optional(p.out_dtype), shape),
              .aux = make(p.aux, shape),
              .backward = p.backward,
              .amax = make(float32_if(p.amax), {1}),
              .bias_grad = make(float32_if(p.bias_grad), {p.n}),
              .narrow_cores = p.narrow_cores};
  if (p.groups != 0) {
    options_.group_sizes = group_sizes_ = random_sizes(p.m, p.groups);
  }
  marker_ = random_tensor(ctx_, {1}, DType::kFloat32, 1, 0);
  static_cast<void>(explain());  // refuses what does not fit together
}

void Workbench::take_samples() {
  constexpr Index kSamples = 128;
  const GemmProblem& p = problem_;
  const auto on_host = [&](const Tensor& x) { return x.device.type == Device::Type::kCpu ? x : to_host(ctx_, x); };
  const auto values_of = [&](const Input& x) {
    return on_host(x.quantized ? dequantize(ctx_, *x.quantized) : x.plain);
  };
  const auto optional_values = [&](const std::optional<TensorView>& x) {
    return x ? on_host({*x, nullptr}) : Tensor{};
  };
  const Tensor a = values_of(a_);
  const Tensor b = values_of(bs_[0]);
  const Tensor c = optional_values(options_.c);
  const Tensor bias = optional_values(options_.bias);
  const Tensor aux = optional_values(p.backward ? options_.aux : std::nullopt);
  std::vector<Index> ends(group_sizes_.size());
  std::partial_sum(group_sizes_.begin(), group_sizes_.end(), ends.begin());

  const Index count = p.batch * p.m * p.n;
  std::mt19937_64 random(count);
  for (Index sample = 0; sample < std::min(kSamples, count); ++sample) {
    const Index index = sample == 0 ? count - 1 : static_cast<Index>(random() % count);
    const Index matrix = index / (p.m * p.n);
    const Index row = index / p.n % p.m;
    const Index col = index % p.n;
    const Index weights = p.groups != 0 ? std::ranges::upper_bound(ends, row) - ends.begin() : matrix;
    double z = 0;
    for (Index i = 0; i < p.k; ++i) {
      z += value_at(a, matrix * p.m * p.k + (p.a.transposed ? i * p.m + row : row * p.k + i)) *
           value_at(b, weights * p.k * p.n + (p.b.transposed ? col * p.k + i : i * p.n + col));
    }
    z = options_.alpha * z + (p.c ? kBeta * value_at(c, index) : 0) + (p.bias ? value_at(bias, col) : 0);
    with_activation(p.activation, [&]<Activation kActivation>() {
      if (p.backward) {
        z *= numerics::activation_slope<kActivation>(static_cast<float>(value_at(aux, index)));
      } else if (kActivation != Activation::kIdentity) {
        z = numerics::activate<kActivation>(static_cast<float>(z));
      }
    });
    samples_.push_back({index, z});
  }
}

Explanation Workbench::explain() const {
  return tuning::explain(ctx_, a_.operand(), bs_[0].operand(), options_, problem_.out_scheme);
}

std::optional<QuantizedTensor> Workbench::run(std::string_view solution, const Input& b) {
  options_.solution = solution;
  std::optional<QuantizedTensor> result;
  if (problem_.out_scheme) {
    result = matmul_quantized(ctx_, a_.operand(), b.operand(), *problem_.out_scheme, options_);
  } else {
    matmul(ctx_, a_.operand(), b.operand(), options_);
  }
  return result;
}

double Workbench::time(std::string_view solution, Index calls) {
  const auto now = [&] {
    if (ctx_.device.type != Device::Type::kCpu) {
      to_host(ctx_, marker_);  // waits for the stream
    }
    return std::chrono::steady_clock::now();
  };
  const auto start = now();
  for (Index call = 0; call < calls; ++call) {
    run(solution, bs_[++turn_ % bs_.size()]);
  }
  return std::chrono::duration<double>(now() - start).count() / real(calls);
}

std::vector<Tensor> Workbench::outputs_of(std::string_view solution) {
  std::vector<TensorView> written;
  for (const auto& x :
       {options_.out, problem_.backward ? std::nullopt : options_.aux, options_.amax, options_.bias_grad}) {
    if (x) {
      const Tensor nans = Context{}.empty(x->shape, x->dtype);
      std::memset(nans.data, 0xFF, nans.nbytes());
      backend::transfer(ctx_, nans, written.emplace_back(*x));
    }
  }
  std::vector<Tensor> outputs;
  if (const std::optional<QuantizedTensor> q = run(solution, bs_[0])) {
    outputs.push_back(to_host(ctx_, dequantize(ctx_, *q)));
  }
  for (const TensorView& x : written) {
    outputs.push_back(to_host(ctx_, x));
  }
  return outputs;
}

double Workbench::error_of(const TensorView& result) const {
  const double largest = *amax(Context{}, result).as<float>();
  double error = 0;
  for (const auto& [index, value] : samples_) {
    error = std::max(error, std::abs(value_at(result, index) - value));
  }
  return std::isfinite(largest) ? error / std::max(largest, 1.0) : largest;
}

}  // namespace nybble::tuning
