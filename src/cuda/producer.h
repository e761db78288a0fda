// Fusion on a GPU: the quantizer's kernel computes its tile instead of loading it.
#pragma once

#include <functional>

#include "core/destination.h"
#include "cuda/kernels/fused_arguments.h"
#include "cuda/quantize.h"

namespace nybble::cuda {

/// The launches that fill a destination, which is not empty.
class Production {
 public:
  Production(const Queue& queue, const Destination& destination);

  /// If not null, an earlier kernel may raise this word to the amax of the values, in place of a pass that measures.
  [[nodiscard]] u32* tensor_amax() const { return quantization_ ? quantization_->tensor_amax() : nullptr; }

  /// `config` and `arguments` describe the source of the values, and nothing else.
  void run(const ProduceConfig& config, const ProduceConfig::Arguments& arguments, bool measured = false) const;

  /// The same for a kernel with a source of its own, which `launch` starts for each pass.
  using Launch = std::function<void(const ProduceConfig&, const ProduceConfig::Arguments&)>;
  void run_with(const Launch& launch, ProduceConfig config = {}, ProduceConfig::Arguments arguments = {},
                bool measured = false) const;

 private:
  const Queue& queue_;
  const Destination& destination_;
  CopiesToFill copies_;
  Matrix values_;  // with no memory, unless they are stored
  std::optional<Quantization> quantization_;
};

/// For values whose two halves come from the same inputs. `run(split, to)` fills `to`, whose columns belong to the
/// second half from `split` on. If that would be inside a thread's octet, each half takes a call of its own.
void produce_halves(const Queue& queue, const Destination& destination,
                    const std::function<void(Index split, const Destination& to)>& run);

inline int dtype_or_absent(const std::optional<TensorView>& x) { return x ? static_cast<int>(x->dtype) : kAbsent; }
inline PlainView view_or_nothing(const std::optional<TensorView>& x) {
  return x ? view_of(matrix_of(*x)) : PlainView{};
}

}  // namespace nybble::cuda
