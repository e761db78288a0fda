// What the host hands to the kernels of norms and activations, in the manner of arguments.h.
#pragma once

#include "cuda/kernels/arguments.h"

namespace nybble::cuda {

/// Neighbouring elements that one thread of these kernels takes: 16 bytes of a 16-bit type.
inline constexpr int kOctet = 8;

struct NormConfig {
  int x_dtype;
  int centered;      ///< whether the mean is taken out
  int weight_dtype;  ///< or kAbsent
  int bias_dtype;    ///< or kAbsent
  int zero_centered_gamma;
};

struct NormArguments {
  PlainView x;
  PlainView weight;
  PlainView bias;
  float* statistics;  ///< each row's mean and factor
  float divisor;      ///< of a row's sums
  float eps;
};

struct ActivationConfig {
  int x_dtype;
  int grad_dtype;  ///< or kAbsent in the forward pass
  int activation;
  int gated;
  int clamped;
};

struct ActivationArguments {
  PlainView a;
  PlainView b;  ///< the linear half of a gate
  PlainView grad;
  i64 split;  ///< in a gate's backward pass, the column of the result at which the gradient of `b` starts
  float limit;
  float alpha;
  float linear_offset;
};

/// Computes a tile of a norm or an activation, and hands it to the quantizer.
struct ProduceConfig {
  static constexpr const char* kKernel = "produce";
  static constexpr const char* kType = "ProduceConfig";
  int is_norm;
  NormConfig norm;
  ActivationConfig activation;
  int stores;
  int sums;
  QuantizeConfig quantize;  ///< has the dtype of the values, and perhaps no outputs

  struct Arguments {
    NormArguments norm;
    ActivationArguments activation;
    QuantizeConfig::Arguments quantize;  ///< its `x` has the shape of the values, and is where they are stored
    float* sums;                         ///< [bands, columns]
  };

  [[nodiscard]] NYBBLE_INLINE bool keeps_tile() const { return sums != 0 || quantize.count != 0; }
  [[nodiscard]] NYBBLE_INLINE int shared_bytes() const { return keeps_tile() ? quantize.shared_bytes() : 0; }
};

/// What both kernels that take whole rows keep at the start of shared memory.
inline constexpr int kRowSlotBytes = 128;

/// Takes each row's statistics, and may go on to store the result or to raise its amax.
struct NormRowsConfig {
  static constexpr const char* kKernel = "norm_rows";
  static constexpr const char* kType = "NormRowsConfig";
  NormConfig norm;
  int lanes;    ///< threads that share a row
  int aligned;  ///< whether every row of every tensor is whole octets on 16 bytes
  int out_dtype;
  int stores;
  int measures;

  struct Arguments {
    NormArguments norm;
    PlainView out;
    u32* amax;
  };
};

/// Each group of `lanes` threads takes a band of rows, and leaves that band's sums for the weight and the bias.
struct NormBackwardConfig {
  static constexpr const char* kKernel = "norm_backward";
  static constexpr const char* kType = "NormBackwardConfig";
  NormConfig norm;
  int lanes;
  int aligned;
  int grad_dtype;
  int extra_dtype;     ///< or kAbsent
  int residual_dtype;  ///< or kAbsent
  int out_dtype;
  int sums_weight;
  int sums_bias;
  int chip_sum_bytes;  ///< the shared memory that holds a block's sums, or 0 if they are too large for it

  struct Arguments {
    NormArguments norm;
    PlainView grad;
    PlainView extra;
    PlainView residual;
    PlainView out;
    float* sums;  ///< for each band, a row for the weight and one for the bias, if wanted, padded to whole octets
    i64 band_rows;
  };
};

}  // namespace nybble::cuda
