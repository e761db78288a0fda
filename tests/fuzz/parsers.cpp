// libFuzzer's targets; NYBBLE_FUZZ names one. Each may refuse its input with nybble's own errors, and with no other.
#include <cmath>
#include <cstring>
#include <iostream>

#include "core/gemm_call.h"
#include "core/matrix.h"
#include "core/named_table.h"
#include "core/solution.h"
#include "jit/disk_cache.h"
#include "jit/program.h"
#include "jit/system.h"
#include "nybble/nybble.h"
#include "ops/gemm/formats.h"

namespace nybble::fuzz {
namespace {

namespace fs = std::filesystem;

void require(bool condition, const char* promise) {
  if (!condition) {
    std::cerr << "broken: " << promise << '\n';
    std::abort();
  }
}

template <class Work>
void unless_refused(const Work& work) {
  try {
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

fs::path file_with(std::string_view text) {
  static const jit::ScratchFolder folder;
  jit::write_file(folder.path() / "file", text);
  return folder.path() / "file";
}

void fuzz_names(std::string_view text) {
  unless_refused([&] { scheme(text).validate(); });
  unless_refused([&] { scheme("nvfp4").on(text).validate(); });
  unless_refused([&] { require(name_of(parse<Format>("format", text)).size() == text.size(), "a name is whole"); });
  unless_refused([&] {
    const std::string spelt = Solution::parse(text).text();
    require(Solution::parse(spelt).text() == spelt, "a solution reads as it is written");
  });
  unless_refused([&] {  // runs whatever schedule it is given
    static const std::vector<float> ones(std::size_t{70} * 90, 1);
    MatmulOptions options;
    options.solution = text;
    const Tensor y = matmul({}, TensorView(ones.data(), DType::kFloat32, {50, 90}),
                            TensorView(ones.data(), DType::kFloat32, {90, 70}), options);
    require(std::count(y.as<float>(), y.as<float>() + y.count(), 90) == y.count(), "no solution changes a product");
  });
}

void fuzz_log(std::string_view text) {
  for (const tuning::LoggedProblem& logged : tuning::read_log(file_with(text)).entries) {
    require(logged.count >= 0, "a count is not negative");
    require(tuning::GemmProblem::from_json(logged.problem.to_json()) == logged.problem, "a problem reads as written");
  }
}

void fuzz_records(std::string_view text) {
  std::string lines(text);  // only this machine's records get far, so "@" stands for its name
  static const std::string device = backend::device_name({}, Device{});
  for (std::size_t at = 0; (at = lines.find('@', at)) != std::string::npos; at += device.size()) {
    lines.replace(at, 1, device);
  }
  const std::vector<tuning::Record> records = tuning::load(file_with(lines)).entries;
  tuning::unload();
  for (const tuning::Record& record : records) {
    const fs::path path = file_with("");
    try {
      tuning::save({}, path, record);
    } catch (const Error& error) {
      require(false, error.what());
    }
    require(tuning::read_records(path).entries.at(0).problem == record.problem, "a record reads as it is written");
  }
}

void fuzz_cache(std::string_view text) {
  static const jit::ScratchFolder folder;
  setenv("NYBBLE_CACHE_DIR", folder.path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  const std::vector<std::string> built = {"code", "log"};
  const auto look_up = [&] { return jit::cached([] { return "key"; }, [&] { return std::vector(built); }); };
  const fs::path entry = folder.path() / jit::digest("key");

  fs::remove(entry);
  look_up();
  std::string damaged = jit::read_file(entry).value_or("");
  damaged.resize(std::max(damaged.size(), text.size()));
  std::transform(text.begin(), text.end(), damaged.begin(), damaged.begin(), std::bit_xor<char>());
  for (const std::string_view content : {std::string_view(damaged), text}) {
    jit::write_file(entry, content);
    require(look_up() == built, "a damaged entry is rebuilt");
  }
  jit::store_cached("key", std::string(text));  // a right checksum over anything
  look_up();
}

/// Takes choices from the front of the input, and then zeros.
class Choices {
 public:
  explicit Choices(std::string_view bytes) : bytes_(bytes) {}

  int below(std::size_t count) { return static_cast<int>(byte() % count); }
  template <class Enum>
  Enum any() {
    return static_cast<Enum>(below(names<Enum>().size()));
  }

  Index size() {
    constexpr std::array<Index, 6> kRare = {-1, 257, Index{1} << 31, Index{1} << 55, INT64_MAX, INT64_MIN};
    const std::size_t choice = byte();
    return choice < 250 ? static_cast<Index>(choice % 70) : kRare[choice - 250];
  }

  Shape shape() {
    std::vector<Index> sizes(below(5));
    std::ranges::generate(sizes, [&] { return size(); });
    return Shape(sizes);
  }

  Scheme scheme() {
    Scheme chosen = nybble::scheme(scheme_names()[below(scheme_names().size())]);
    const int changes = below(256);
    const int side = 8 << below(7);
    chosen.format = (changes & 1) != 0 ? any<Format>() : chosen.format;
    chosen.block = (changes & 2) != 0 ? Block{std::array{0, 1, side}[below(3)], side * below(2)} : chosen.block;
    chosen.scale_format = (changes & 4) != 0 ? any<Format>() : chosen.scale_format;
    chosen.rule = (changes & 8) != 0 ? any<ScaleRule>() : chosen.rule;
    chosen.global_scope = (changes & 16) != 0 ? any<GlobalScope>() : chosen.global_scope;
    chosen.hadamard = (changes & 32) != 0;
    return chosen;
  }

  /// Mostly what is asked for, in exactly as much memory as it needs.
  Tensor part(const Shape& expected, DType dtype) {
    const TensorView like(nullptr, below(32) == 1 ? any<DType>() : dtype, below(32) == 1 ? shape() : expected);
    if (like.count() > kMostElements) {
      throw ShapeError("too large to try");
    }
    const Tensor x = Context{}.empty(like.shape, like.dtype);
    for (Index i = 0; i < x.nbytes(); ++i) {
      x.as<char>()[i] = bytes_.empty() ? '\0' : bytes_[i % bytes_.size()];
    }
    return x;
  }

  static constexpr Index kMostElements = 40000;

 private:
  std::size_t byte() {
    const auto first = static_cast<unsigned char>(bytes_.empty() ? 0 : bytes_[0]);
    bytes_.remove_prefix(bytes_.empty() ? 0 : 1);
    return first;
  }

  std::string_view bytes_;
};

void use(const QuantizedTensor& q, Choices& choices) {
  const Tensor values = dequantize({}, q);
  global_multiplier({}, q);
  if (q.shape.rank() >= 2) {
    const Tensor again = dequantize({}, transpose({}, transpose({}, q)));
    const auto is_same = [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); };
    require(std::equal(values.as<float>(), values.as<float>() + values.count(), again.as<float>(), is_same),
            "transposing twice changes no value");
  }
  const DType dtype = choices.below(2) == 0 ? DType::kBFloat16 : DType::kFloat32;
  const Tensor tokens = choices.part({choices.below(20), q.shape[-1]}, dtype);
  unless_refused([&] { linear({}, tokens, q); });
  unless_refused([&] { linear({}, q, tokens); });
  if (q.shape.count(1) <= 300) {
    linear({}, q, q);
  }
}

void fuzz_parts(std::string_view bytes) {
  Choices choices(bytes);
  cpu::set_target(cpu::targets()[choices.below(cpu::targets().size())]);
  const Scheme scheme = choices.scheme();
  const Shape shape = choices.shape();
  const auto axis = choices.any<Axis>();
  unless_refused([&] { QuantizedTensor::from_parts({}, {}, scheme, shape, {}, axis); });

  scheme.validate();
  const QuantizedShapes shapes = shapes_of(scheme, TensorView(nullptr, DType::kUInt8, shape).shape, axis);
  std::optional<GlobalScale> global;
  if ((scheme.global_scope != GlobalScope::kNone) != (choices.below(32) == 1)) {
    const Index count = std::array<Index, 3>{1, shapes.lines, choices.size()}[choices.below(3)];
    global = {choices.part({count}, DType::kFloat32), choices.any<GlobalForm>()};
  }
  const Tensor data = choices.part(shapes.data, DType::kUInt8);
  const Tensor scales = choices.part(shapes.scales, scheme.scale_format ? DType::kUInt8 : DType::kFloat32);
  const QuantizedTensor q =
      QuantizedTensor::from_parts(data, scales, scheme, shape, global, axis, choices.any<DType>());
  if (std::ranges::max(shape) <= Choices::kMostElements) {  // an empty tensor can still have a huge product
    use(q, choices);
  }
}

}  // namespace
}  // namespace nybble::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace nybble::fuzz;
  static const nybble::NamedTable<void (*)(std::string_view)> targets = {{"names", fuzz_names},
                                                                         {"log", fuzz_log},
                                                                         {"records", fuzz_records},
                                                                         {"cache", fuzz_cache},
                                                                         {"parts", fuzz_parts}};
  static const auto target = targets.find("NYBBLE_FUZZ", nybble::jit::setting("NYBBLE_FUZZ"));
  unless_refused([&] { target({data, size}); });
  return 0;
}
