// The `Config` and `Arguments` of the kernels for expert routing, the loss and the optimizers. See arguments.h.
#pragma once

#include "cuda/kernels/arguments.h"
#include "nybble/numerics/update_rule.h"

namespace nybble::cuda {

/// nybble::Link.
struct alignas(8) RowLink {
  int row;
  int slot;
};

struct PermuteConfig {
  static constexpr const char* kKernel = "permute";
  static constexpr const char* kType = "PermuteConfig";
  static constexpr int kSpread = 0;          ///< a thread for each run of each token
  static constexpr int kCombine = 1;         ///< likewise
  static constexpr int kSpreadWithDots = 2;  ///< `kLanes` threads for each token
  static constexpr int kClear = 3;           ///< `kLanes` threads for each row
  static constexpr int kLanes = 32;
  int operation;
  int dtype;

  struct Arguments {
    PlainView tokens;
    PlainView rows;
    const RowLink* links;
    i64 slots;
    const float* weights;
    PlainView dot_with;
    float* dots;
    u8* reached;  ///< a flag for each row
  };
};

struct CrossEntropyConfig {
  static constexpr const char* kKernel = "cross_entropy";
  static constexpr const char* kType = "CrossEntropyConfig";
  static constexpr int kSharedBytes = 3 * 4 * (kThreads / 32);
  static constexpr int kLosses = 0;     ///< a block for each token
  static constexpr int kGradients = 1;  ///< likewise
  static constexpr int kMean = 2;       ///< one block
  int operation;
  int dtype;

  struct Arguments {
    i64 tokens;
    void* logits;
    i64 classes;
    i64 inner_tokens;
    i64 outer_stride;
    i64 inner_stride;
    const i64* targets;
    i64 ignored;
    float smoothing;
    int is_mean;
    float* losses;  ///< or the gradient of those or of their mean
    float* mean;
    float* normalizers;
    void* grad_logits;
  };
};

struct OptimizerConfig {
  static constexpr const char* kKernel = "optimizer";
  static constexpr const char* kType = "OptimizerConfig";
  static constexpr int kCapacity = 64;  ///< as many entries as fit the 4 KiB of arguments that every chip takes
  static constexpr int kBlockElements = 16 * kThreads;
  int is_adam;

  struct Arguments {
    UpdateRule rule;
    int entry_count;
    int first_blocks[kCapacity];
    UpdateEntry entries[kCapacity];
  };
};

static_assert(sizeof(OptimizerConfig::Arguments) <= 4096);

}  // namespace nybble::cuda
