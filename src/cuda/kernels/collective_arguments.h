// What the host hands to the kernels of collectives.
#pragma once

#include "cuda/kernels/arguments.h"

namespace nybble::cuda {

/// The most ranks whose addresses a kernel takes one by one.
inline constexpr int kListedRanks = 16;

/// The values of nybble::ReduceOp.
inline constexpr int kSum = 0;
inline constexpr int kAvg = 1;
inline constexpr int kMax = 2;

struct WireConfig {
  int dtype;
  int scaled;
  Encoding encoding;  ///< if it is not scaled, only the format of elements that are codes
  int hadamard;
};

/// Where the parts of a message lie.
struct WireLayout {
  i64 codes;  ///< how many
  i64 scales_offset;
  i64 global_offset;
  float scale_max;
};

struct RelayConfig {
  static constexpr const char* kKernel = "relay";
  static constexpr const char* kType = "RelayConfig";
  WireConfig from;
  WireConfig to;
  int rule;
  int stochastic;
  int four_over_six;  ///< 0, or the power of the error
  int measures_hadamard;

  struct Arguments {
    /// With more than fit here, the first is rank 0's place in a row with `stride`, and the second is `odd_rank`'s.
    const u8* sources[kListedRanks];
    i64 stride;
    int odd_rank;
    int ranks;
    int op;
    int in_float16;
    i64 count;
    WireLayout from;
    WireLayout to;
    u8* message;
    void* values;
    u32* measured;
    const float* amax;
    float amax_floor;
    float largest_multiplier;
    u64 seed;
    i64 first_frame;
  };
};

struct MeetConfig {
  static constexpr const char* kKernel = "meet";
  static constexpr const char* kType = "MeetConfig";
  int unused;

  struct Arguments {
    u32* flags[kListedRanks];  ///< in each rank's memory, a word for each rank
    u64 nanoseconds;
    u32 count;
    int rank;
    int ranks;
  };
};

struct SwitchConfig {
  static constexpr const char* kKernel = "switch_sum";
  static constexpr const char* kType = "SwitchConfig";
  int dtype;
  int format;  ///< if the elements are codes

  struct Arguments {
    void* multicast;
    i64 chunks;
    i64 buffer_bytes;  ///< these two are for the model alone
    int ranks;
  };
};

}  // namespace nybble::cuda
