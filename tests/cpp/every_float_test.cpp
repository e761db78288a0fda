// Every float32 through every vector encoder on every target, against the scalar definitions. The whole range takes
// minutes: --gtest_also_run_disabled_tests --gtest_filter='EveryFloat.*'
#include <cmath>
#include <cstring>
#include <numeric>

#include "nybble/numerics/random.h"
#include "support.h"

namespace nybble::test {
namespace {

using namespace numerics;

constexpr u32 kRun = 1 << 16;  // neighbours, which share a sign and an exponent
constexpr u32 kRuns = 1 << 16;
constexpr u32 kAnchors = 64;
constexpr std::uint64_t kSeed = 7;

class EveryFloat : public testing::Test {
 protected:
  void SetUp() override {
    for (u32 i = 0; i < random_.size(); i += kElementsPerDraw) {
      const Random128 bits = rounding_bits(kSeed, 0, 0, i / kElementsPerDraw);
      std::memcpy(&random_[i], &bits, kElementsPerDraw);
    }
  }
  void TearDown() override { cpu::set_target(previous_); }

  void check_runs(u32 first, u32 step) {
    for (u32 run = first; run < kRuns && !HasFailure(); run += step) {
      std::iota(bits_.begin(), bits_.begin() + kRun, run * kRun);
      for (u32 format = 0; format < kFormatCount; ++format) {
        check_format(static_cast<Format>(format));
      }
    }
  }

 private:
  void check_format(Format format) {
    const FormatSpec f = spec(format);
    const bool are_finite = is_finite(from_bits(bits_[0]));
    if (format == Format::kE8M0) {
      for (const auto rounding : {ExponentRounding::kUp, ExponentRounding::kDown, ExponentRounding::kNearest}) {
        check_encode(format, {true, rounding}, [&](float x, u32) { return encode_e8m0(x, rounding, true); });
      }
      check_encode(format, {false}, [](float x, u32) { return encode_e8m0(x, ExponentRounding::kUp, false); });
      return;
    }
    const auto nearest = [&](float x, u32) {
      return format == Format::kE4M3B15 ? saturate_e4m3b15(x) : saturate(f, x);
    };
    if (f.has_nan()) {
      for (const bool saturating : {true, false}) {
        check_encode(format, {saturating}, [&](float x, u32) { return numerics::encode(f, x, saturating); });
      }
    } else if (are_finite) {
      check_encode(format, {}, nearest);
    }
    if (are_finite) {
      check_quantize(format, Rounding::kNearest, nearest);
      check_quantize(format, Rounding::kStochastic, [&](float x, u32 r) { return saturate_stochastically(f, x, r); });
    }
  }

  /// A code only grows with the magnitude and with the random bits, so values between two of one code have that code.
  template <class Definition>
  void expect(const Definition& code_of, u32 first = 0, u32 count = kRun) {
    const u32 lowest = code_of(from_bits(bits_[first]), 0);
    if (lowest == code_of(from_bits(bits_[first + count - 1]), 255)) {
      std::memset(&expected_[first], static_cast<int>(lowest), count);
    } else if (count > 256) {
      expect(code_of, first, count / 2);
      expect(code_of, first + count / 2, count / 2);
    } else {
      for (u32 i = first; i < first + count; ++i) {
        expected_[i] = code_of(from_bits(bits_[i]), random_[i]);
      }
    }
  }

  template <class Definition>
  void check_encode(Format format, const EncodeOptions& options, const Definition& definition) {
    expect(definition);
    for (const std::string_view target : targets_) {
      cpu::set_target(target);
      const Tensor codes = nybble::encode(ctx_, TensorView(bits_.data(), DType::kFloat32, {kRun}), format, options);
      ASSERT_EQ(std::memcmp(codes.data, expected_.data(), kRun), 0)
          << "encode to " << name_of(format) << " on " << target << ", from " << std::hex << bits_[0];
    }
  }

  /// Anchors of the format's largest value hold the scale at 1 up to the next power of two, saturation included.
  template <class Definition>
  void check_quantize(Format format, Rounding rounding, const Definition& definition) {
    const FormatSpec f = spec(format);
    std::fill_n(bits_.begin() + kRun, kAnchors, to_bits(f.max));
    const int exponent = static_cast<int>(magnitude_bits(from_bits(bits_[0])) >> 23) - 127;
    const float scale = std::ldexp(1.0F, std::max(std::min(exponent - f.max_exponent(), 127), 0));
    expect([&](float x, u32 random) { return definition(x / scale, random); });
    const u32 bytes = format == Format::kE2M1 ? kRun / 2 : kRun;
    for (std::size_t i = 0; bytes != kRun && i < bytes; ++i) {
      expected_[i] = expected_[2 * i] | expected_[2 * i + 1] << 4;
    }
    const Scheme scheme{format, Block::row(), Format::kE8M0, ScaleRule::kFloor, {}, 0, 0, rounding};
    const TensorView x(bits_.data(), DType::kFloat32, {kRun + kAnchors});
    for (const std::string_view target : targets_) {
      cpu::set_target(target);
      ASSERT_EQ(std::memcmp(quantize(ctx_, x, scheme, Axis::kRow, {kSeed}).data.data, expected_.data(), bytes), 0)
          << name_of(rounding) << " to " << name_of(format) << " on " << target << ", from " << std::hex << bits_[0];
    }
  }

  const Context ctx_{.threads = 1};
  const std::string_view previous_ = cpu::target();
  const std::vector<std::string_view> targets_ = cpu::targets();
  std::vector<u32> bits_ = std::vector<u32>(kRun + kAnchors);
  Bytes random_ = Bytes(kRun);
  Bytes expected_ = Bytes(kRun);
};

TEST_F(EveryFloat, InASample) { check_runs(0, 3923); }

TEST_F(EveryFloat, DISABLED_InEvenRuns) { check_runs(0, 2); }

TEST_F(EveryFloat, DISABLED_InOddRuns) { check_runs(1, 2); }

}  // namespace
}  // namespace nybble::test
