// The processor by its design and not its brand, which says little in a cloud, and the instruction set in use.
#include <map>

#include "core/gemm_call.h"
#include "nybble/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <fstream>
#endif

namespace nybble::cpu {
namespace {

std::string processor() {
#ifdef __x86_64__
  std::array<unsigned, 3> vendor{};
  unsigned version = 0;
  unsigned unused = 0;
  __get_cpuid(0, &unused, vendor.data(), &vendor[2], &vendor[1]);
  __get_cpuid(1, &version, &unused, &unused, &unused);
  const auto field = [&](int shift, unsigned mask) { return (version >> shift) & mask; };
  const auto letters = std::bit_cast<std::array<char, sizeof(vendor)>>(vendor);
  return std::string(letters.begin(), letters.end()) + " family " + std::to_string(field(8, 15) + field(20, 255)) +
         " model " + std::to_string(field(4, 15) + 16 * field(16, 15));
#else
  std::string id;
  std::ifstream("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1") >> id;
  return "cpu " + id;
#endif
}

}  // namespace

const std::string& device_name(const Context& /*ctx*/, Device /*device*/) {
  static const auto* const names = [] {
    auto* by_target = new std::map<std::string_view, std::string>;
    for (const std::string_view name : targets()) {
      (*by_target)[name] = processor() + ", " + std::string(name);
    }
    return by_target;
  }();
  return names->at(target());
}

}  // namespace nybble::cpu
