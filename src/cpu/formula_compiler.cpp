#include "cpu/formula_compiler.h"

#include "cpu/targets.h"
#include "jit/host_compiler.h"

namespace nybble::cpu {
namespace {

std::shared_ptr<void> compile(const Formula& formula, std::span<const Access> accesses) {
  std::ostringstream source;
  source << "#define NYBBLE_COMPILES_FORMULA\n#include \"cpu/kernels/formula_loop.h\"\nusing namespace nybble::cpu;\n"
         << "NYBBLE_EXPORT void nybble_formula(const FormulaOperand* operands, long rows, long cols) {\n"
         << "  FormulaRows<" << formula.inputs;
  for (const Access access : accesses) {
    source << ", Access{" << static_cast<int>(access) << "}";
  }
  source << ">::run(operands, rows, cols);\n}\n" << formula.source;
  const auto library = std::make_shared<jit::HostLibrary>(
      jit::Program{.source = source.str(), .debug = formula.debug, .lineinfo = formula.lineinfo});
  return {library, library->symbol<void>("nybble_formula")};
}

}  // namespace

FormulaLoop* loop_of(const Formula& formula, std::span<const Access> accesses) {
  auto key = static_cast<std::uint64_t>(active_target());
  for (const Access access : accesses) {
    key = key << 2 | static_cast<std::uint64_t>(access);
  }
  return reinterpret_cast<FormulaLoop*>(formula.on_host.get(key, [&] { return compile(formula, accesses); }));
}

FormulaLoop* float32_loop_of(const Formula& formula) {
  constexpr std::array<Access, 2 * formula::kMaxInputs + 1> kFloat32{};
  return loop_of(formula, std::span(kFloat32).first(formula.inputs + formula.results));
}

}  // namespace nybble::cpu
