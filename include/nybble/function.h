// Elementwise functions that compile at run time, into loops of their own or into the quantizer and the GEMM.
// Python's `nybble.jit.function` writes their source. On a CPU they need a C++ compiler.
#pragma once

#include <string>

#include "nybble/gemm.h"
#include "nybble/quantize.h"

namespace nybble {

struct Formula;

/// Each source includes "nybble/numerics/formula.h" and defines its `evaluate`.
struct FunctionDefinition {
  std::string name;  ///< for messages
  int arity = 1;
  std::string value;  ///< gives one result from `arity` inputs
  /// Takes the gradient of that result as one more input, and gives that of each argument. Only the backward pass of
  /// an activation needs it.
  std::string gradient;
  int cost = 30;          ///< a speed hint: about how many arithmetic operations the value takes
  bool debug = false;     ///< compiles without optimisation, and with debug information
  bool lineinfo = false;  ///< keeps source lines for profilers
};

/// Compiles for each device and mix of types when that first runs. Threads may share it. It can also be the `function`
/// of a `Nonlinearity` or of `MatmulOptions`.
class NYBBLE_API ElementwiseFunction {
 public:
  explicit ElementwiseFunction(FunctionDefinition definition);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int arity() const;
  /// The forward or backward pass of an activation, for `op`. Throws TypeError unless it has `arity` arguments.
  [[nodiscard]] const Formula& formula(const char* op, int arity, bool backward) const;

 private:
  std::string name_;
  std::shared_ptr<const Formula> value_;
  std::shared_ptr<const Formula> gradient_;
};

/// `function` of plain or quantized inputs, which broadcast. Arithmetic is float32, and the result is rounded once: to
/// `dtype`, or else to the type that the inputs share, or else to float32. Scalars count only among scalars.
NYBBLE_API Tensor evaluate(const Context& ctx, const ElementwiseFunction& function, std::span<const Operand> inputs,
                           std::optional<DType> dtype = std::nullopt);

/// The bits that `quantize` gives for the result of `evaluate` in `dtype`, by rows.
NYBBLE_API QuantizedTensor evaluate_quantized(const Context& ctx, const ElementwiseFunction& function,
                                              std::span<const Operand> inputs, const Scheme& scheme,
                                              DType dtype = DType::kFloat32, const QuantizeOptions& options = {});

}  // namespace nybble
