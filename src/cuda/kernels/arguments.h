// What the host hands to each kernel. A `Config` is compiled in and holds only ints, so that it can be written out as
// source; its `Arguments` are passed at launch. Like every file here, this includes no standard header.
#pragma once

#include "nybble/numerics/scale_rules.h"

namespace nybble::cuda {

using numerics::u16;
using numerics::u32;
using numerics::u64;
using numerics::u8;
using i64 = long long;

inline constexpr int kThreads = 256;
/// Elements that one thread takes at a time: the shortest block, and one Hadamard run.
inline constexpr int kRun = 16;
inline constexpr int kTile = 128;
inline constexpr int kTileShift = 7;
/// The shift of a block that spans the matrix.
inline constexpr int kWhole = 62;

/// The values of nybble::DType.
inline constexpr int kFloat32 = 0;
inline constexpr int kBFloat16 = 1;
inline constexpr int kFloat16 = 2;
inline constexpr int kCodes = 3;
inline constexpr int kAbsent = -1;

NYBBLE_INLINE int element_bytes(int dtype) { return dtype == kFloat32 ? 4 : (dtype == kCodes ? 1 : 2); }

struct PlainView {
  void* data;
  i64 rows;
  i64 cols;
  i64 row_stride;
  i64 col_stride;
};

/// How to read a quantized matrix. Its blocks run along `depth`, one `line` after another.
struct Encoding {
  int format;
  int scale_format;  ///< or kAbsent for float32
  int across_shift;
  int along_shift;
  int global_form;  ///< or kAbsent
  int global_per_line;
  int line_major;  ///< whether neighbouring codes are along a line
  int swizzled;    ///< whether scales lie in cuBLAS's tiles of 128 lines by 4 blocks, one for every line

  [[nodiscard]] NYBBLE_INLINE numerics::FormatSpec element() const {
    return numerics::spec(static_cast<Format>(format));
  }
  [[nodiscard]] NYBBLE_INLINE bool is_packed() const { return static_cast<Format>(format) == Format::kE2M1; }
  [[nodiscard]] NYBBLE_INLINE int scale_line_shift() const { return swizzled != 0 ? 0 : across_shift; }
  bool operator==(const Encoding&) const = default;
};

struct QuantizedView {
  u8* codes;
  i64 pitch;  ///< in bytes
  i64 lines;
  i64 depth;
  i64 stored_lines;  ///< with padding
  i64 stored_depth;

  void* scales;
  i64 scale_lines;  ///< with padding
  i64 scale_blocks;
  i64 scale_line_stride;
  i64 scale_block_stride;

  float* globals;
  i64 first_line;
  i64 lines_per_global;
  float scale_max;
};

NYBBLE_INLINE i64 scale_offset(bool swizzled, const QuantizedView& q, i64 line, i64 block) {
  return swizzled ? ((line >> 7) * (q.scale_blocks >> 2) + (block >> 2)) * 512 + (line & 31) * 16 +
                        ((line >> 5) & 3) * 4 + (block & 3)
                  : line * q.scale_line_stride + block * q.scale_block_stride;
}

struct OutputConfig {
  Encoding encoding;
  int by_columns;
  int rule;
  int stochastic;
  int hadamard;
  int four_over_six;  ///< 0, or the power of the error: 1 or 2

  /// Whether the amax of a block, or else the global amax, takes a pass of its own.
  [[nodiscard]] NYBBLE_INLINE bool has_wide_blocks() const { return encoding.along_shift > kTileShift; }
  [[nodiscard]] NYBBLE_INLINE bool has_global() const { return encoding.global_form != kAbsent; }
  [[nodiscard]] NYBBLE_INLINE bool has_squares() const { return encoding.across_shift != 0 && !has_wide_blocks(); }
  bool operator==(const OutputConfig&) const = default;
};

struct OutputArguments {
  QuantizedView q;
  u32* block_amax;  ///< [line blocks, `blocks`], for wide blocks
  i64 blocks;
  u32* global_amax;
  i64 first_row;
  float amax_floor;
  float largest_multiplier;
};

struct QuantizeConfig {
  static constexpr const char* kKernel = "quantize";
  static constexpr const char* kType = "QuantizeConfig";
  int dtype;
  int measuring;  ///< the pass that only raises wide amaxes
  int delayed;
  int calibrated;  ///< 0, or 1 more than the form of the scales that are given in the place of amaxes
  int count;
  OutputConfig outputs[2];

  struct Arguments {
    PlainView x;
    OutputArguments outputs[2];
    u64 seed;
    const u64* seed_offset;
    const float* delayed_multiplier;
    u32* delayed_amax;
  };

  [[nodiscard]] NYBBLE_INLINE bool needs_byte_tile() const {
    bool needed = false;
    for (int i = 0; i < count && measuring == 0; ++i) {
      needed =
          needed || outputs[i].stochastic != 0 || outputs[i].encoding.line_major == 0 || outputs[i].four_over_six != 0;
    }
    return needed;
  }
  static constexpr int kSmallBytes = 1024;
  [[nodiscard]] NYBBLE_INLINE int shared_bytes() const {
    return kSmallBytes + kTile * kTile * (element_bytes(dtype) + (needs_byte_tile() ? 1 : 0));
  }
};

/// Decodes a matrix, keeping its orientation and padding it with zeros.
struct ConvertConfig {
  static constexpr const char* kKernel = "convert";
  static constexpr const char* kType = "ConvertConfig";
  Encoding from;
  int scaling;  ///< nybble::Scaling
  int undo_hadamard;
  int to_dtype;  ///< kCodes for codes of `to_format`: the same as they were, or else E4M3
  int to_format;
  int regrouped;  ///< whether values are divided by a new scale for each line

  struct Arguments {
    QuantizedView q;
    PlainView out;  ///< for codes, its row stride is in bytes
    const float* line_scales;
    u64* inexact;
  };
};

/// Moves scales into another layout, block size or format.
struct RescaleConfig {
  static constexpr const char* kKernel = "rescale";
  static constexpr const char* kType = "RescaleConfig";
  Encoding from;
  Encoding to;

  struct Arguments {
    QuantizedView from;
    QuantizedView to;
  };
};

/// The product of two bfloat16 matrices whose partial sums take float32 scales.
struct ScaledGemmConfig {
  static constexpr const char* kKernel = "scaled_gemm";
  static constexpr const char* kType = "ScaledGemmConfig";
  static constexpr int kStep = 32;  ///< the depth is a multiple of this
  static constexpr int kSharedBytes = 2 * 2 * kTile * (kStep + 8) * 2;
  int period_shift;
  int a_is_scaled;
  Encoding a;
  int w_is_scaled;
  Encoding w;

  struct Arguments {
    PlainView a_values;
    PlainView w_values;
    QuantizedView a;
    QuantizedView w;
    PlainView out;  ///< float32
  };
};

/// Rows that one partial sum covers. Every kernel cuts them alike, so fusion and strides change no bit of a sum.
inline constexpr int kBandRows = 64;

struct SumRowsConfig {
  static constexpr const char* kKernel = "sum_rows";
  static constexpr const char* kType = "SumRowsConfig";
  int dtype;
  int out_dtype;

  struct Arguments {
    PlainView x;
    PlainView out;  ///< one row for each band
  };
};

struct DelayedEntry {
  u32* history;
  float* multiplier;
  float target;
};

/// The most entries that fit the 4 KiB of arguments that every chip takes, and the 32 KiB of NVIDIA's.
inline constexpr int kFewEntries = 168;
inline constexpr int kManyEntries = 1360;

template <int kCapacity>
struct DelayedConfig {
  static constexpr const char* kKernel = "update_delayed";
  static constexpr const char* kType =
      kCapacity == kFewEntries ? "DelayedConfig<kFewEntries>" : "DelayedConfig<kManyEntries>";
  int capacity = kCapacity;

  /// The entries travel as kernel arguments, which a CUDA graph captures and which need no copy.
  struct Arguments {
    int length;
    int use_maximum;
    DelayedEntry entries[kCapacity];
  };
};

/// The kernels that take one element a thread.
struct ElementwiseConfig {
  static constexpr const char* kKernel = "elementwise";
  static constexpr const char* kType = "ElementwiseConfig";
  static constexpr int kMaxRank = 8;
  static constexpr int kCopy = 0;
  static constexpr int kEncode = 1;
  static constexpr int kDecode = 2;
  static constexpr int kGlobalMultiplier = 3;
  static constexpr int kTransposeNibbles = 4;
  int operation;
  int dtype;
  int format;
  int saturate;
  int variant;  ///< the ExponentRounding, or the GlobalForm

  struct Arguments {
    const void* x;
    void* out;
    i64 count;
    int rank;
    i64 sizes[kMaxRank];  ///< of `out`; `strides` are those of `x`
    i64 strides[kMaxRank];
    u32* failed;
    float range;
    i64 source_rows;
  };
};

}  // namespace nybble::cuda
