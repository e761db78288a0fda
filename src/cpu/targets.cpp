#include "cpu/targets.h"

#include <array>
#include <atomic>
#include <cstdlib>

#include "nybble/cpu.h"
#include "nybble/names.h"

#if __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "-ffast-math, -Ofast and their parts would change nybble's bits and hide NaNs: take them out of CXXFLAGS"
#endif

namespace nybble::cpu {
namespace {

#ifdef __aarch64__
constexpr std::string_view kBaselineName = "neon";
#else
constexpr std::string_view kBaselineName = "portable";
#endif

constexpr std::array<std::string_view, 4> kNames = {"avx512_bf16", "avx512", "avx2", kBaselineName};

// Each level needs the one below it. The builtin also checks that the system saves the wide registers.
Target best_target() {
#ifdef __x86_64__
#define NYBBLE_HAS(feature) (__builtin_cpu_supports(feature) != 0)
  if (NYBBLE_HAS("avx2") && NYBBLE_HAS("fma") && NYBBLE_HAS("bmi") && NYBBLE_HAS("bmi2")) {
    if (!(NYBBLE_HAS("avx512f") && NYBBLE_HAS("avx512cd") && NYBBLE_HAS("avx512vl") && NYBBLE_HAS("avx512dq") &&
          NYBBLE_HAS("avx512bw"))) {
      return Target::kAvx2;
    }
    const bool recent = NYBBLE_HAS("avx512bf16") && NYBBLE_HAS("avx512vnni") && NYBBLE_HAS("avx512vbmi") &&
                        NYBBLE_HAS("avx512vbmi2") && NYBBLE_HAS("avx512bitalg") && NYBBLE_HAS("avx512vpopcntdq") &&
                        NYBBLE_HAS("gfni");
    return recent ? Target::kAvx512Bf16 : Target::kAvx512;
  }
#endif
  return Target::kBaseline;
}

std::span<const std::string_view> available() {
  return std::span(kNames).subspan(static_cast<std::size_t>(best_target()));
}

Target parse_target(std::string_view argument, std::string_view name) {
  return static_cast<Target>(static_cast<std::size_t>(best_target()) + find_name(argument, name, available()));
}

std::atomic<Target>& active() {
  static std::atomic<Target> target = [] {
    const char* name = std::getenv("NYBBLE_CPU_TARGET");  // NOLINT(concurrency-mt-unsafe): read once
    return name != nullptr && *name != '\0' ? parse_target("NYBBLE_CPU_TARGET", name) : best_target();
  }();
  return target;
}

}  // namespace

Target active_target() { return active().load(std::memory_order_relaxed); }

std::vector<std::string_view> targets() { return {available().begin(), available().end()}; }

std::string_view target() { return kNames[static_cast<std::size_t>(active_target())]; }

void set_target(std::string_view name) { active() = parse_target("CPU target", name); }

}  // namespace nybble::cpu
