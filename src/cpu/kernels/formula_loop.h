// The loop around a user's formula, which the host's compiler vectorises at run time. It includes no standard header.
#pragma once

#include "nybble/numerics/formula.h"

namespace nybble::cpu {

/// How the loop reads or writes an operand. A shared one has one value for each row.
enum class Access : numerics::u8 { kFloat32, kBFloat16, kSharedFloat32, kSharedBFloat16 };

struct FormulaOperand {
  char* data;
  long row_bytes;
};

/// The operands are the inputs and then the results, which overlap nothing.
using FormulaLoop = void(const FormulaOperand* operands, long rows, long cols);

/// Rows that are a multiple of this long are fastest.
inline constexpr long kFormulaChunk = 32;

#ifdef NYBBLE_COMPILES_FORMULA

/// Rounds a chunk to nearest even.
NYBBLE_ELEMENTARY void store_bfloat16(const float* values, numerics::u16* out) {
#ifdef __AVX512BF16__
  using Floats = float __attribute__((vector_size(64)));
  Floats low;
  Floats high;
  __builtin_memcpy(&low, values, sizeof(low));
  __builtin_memcpy(&high, values + kFormulaChunk / 2, sizeof(high));
  bool has_subnormal = false;  // which the instruction would flush
  numerics::u16 of_low = 0;
  numerics::u16 of_high = 0;
  asm("vfpclassps $0x20, %3, %1; vfpclassps $0x20, %4, %2; kortestw %1, %2"
      : "=@ccnz"(has_subnormal), "=k"(of_low), "=k"(of_high)
      : "v"(low), "v"(high));
  if (__builtin_expect(!has_subnormal, 1)) {
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
    __builtin_memcpy(out, &low, sizeof(low));
    return;
  }
#endif
  for (long i = 0; i < kFormulaChunk; ++i) {
    out[i] = numerics::to_bfloat16(values[i]);
  }
}

template <int kInputs, Access... kAccesses>
class FormulaRows {
 public:
  static void run(const FormulaOperand* operands, long rows, long cols) {
    const long whole = cols / kFormulaChunk * kFormulaChunk;
    if (whole != 0) {
      run_chunks(operands, rows, whole);
    }
    for (long row = 0; whole != cols && row < rows; row += kTailRows) {
      run_tails(operands, row, numerics::smaller(rows - row, kTailRows), whole, cols - whole);
    }
  }

 private:
  static constexpr int kCount = sizeof...(kAccesses);
  static constexpr Access kAccess[] = {kAccesses...};
  static constexpr long kTailRows = 8;
  static constexpr long kPrefetchBytes = 2048;  // ahead of each input

  static NYBBLE_INLINE bool is_wide(int i) {
    return kAccess[i] == Access::kFloat32 || kAccess[i] == Access::kSharedFloat32;
  }
  /// The bytes from one column to the next.
  static NYBBLE_INLINE long step(int i) { return kAccess[i] >= Access::kSharedFloat32 ? 0 : (is_wide(i) ? 4 : 2); }

  static NYBBLE_ELEMENTARY float load(int i, const char* row, long col) {
    return is_wide(i) ? reinterpret_cast<const float*>(row)[col]
                      : numerics::from_bfloat16(reinterpret_cast<const numerics::u16*>(row)[col]);
  }

  template <int... kIndices>
  struct Indices {};
  template <int kLeft, int... kIndices>
  static auto indices_below() {
    if constexpr (kLeft == 0) {
      return Indices<kIndices...>{};
    } else {
      return indices_below<kLeft - 1, kLeft - 1, kIndices...>();
    }
  }

  template <int... kIn, int... kOut>
  static NYBBLE_ELEMENTARY void run_row(const FormulaOperand* operands, long row, long cols, Indices<kIn...>,
                                        Indices<kOut...>) {
    const char* const from[] = {operands[kIn].data + row * operands[kIn].row_bytes...};
    char* const to[] = {operands[kInputs + kOut].data + row * operands[kInputs + kOut].row_bytes...};
    const float shared[] = {(step(kIn) == 0 ? load(kIn, from[kIn], 0) : 0)...};
    for (long first = 0; first < cols; first += kFormulaChunk) {
      (prefetch(from[kIn] + kPrefetchBytes + first * step(kIn), kFormulaChunk * step(kIn)), ...);
      float unrounded[sizeof...(kOut)][kFormulaChunk];
      float* const wide[] = {is_wide(kInputs + kOut) ? reinterpret_cast<float*>(to[kOut]) + first : unrounded[kOut]...};
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
      for (long i = 0; i < kFormulaChunk; ++i) {
        const float inputs[] = {(step(kIn) == 0 ? shared[kIn] : load(kIn, from[kIn], first + i))...};
        float results[sizeof...(kOut)];
        formula::evaluate(inputs, results);
        ((wide[kOut][i] = results[kOut]), ...);
      }
      ((is_wide(kInputs + kOut) ? void()
                                : store_bfloat16(wide[kOut], reinterpret_cast<numerics::u16*>(to[kOut]) + first)),
       ...);
    }
  }

  static NYBBLE_ELEMENTARY void prefetch(const char* first, long bytes) {
    for (long line = 0; line < bytes; line += 64) {
      __builtin_prefetch(first + line);
    }
  }

  /// The one copy of the formula, so that it compiles quickly and every element takes the same instructions.
  __attribute__((noinline, noclone)) static void run_chunks(const FormulaOperand* operands, long rows, long cols) {
    for (long row = 0; row < rows; ++row) {
      run_row(operands, row, cols, indices_below<kInputs>(), indices_below<kCount - kInputs>());
    }
  }

  /// Pads the last `count` columns of some rows to whole chunks.
  static void run_tails(const FormulaOperand* operands, long top, long rows, long col, long count) {
    alignas(64) char padded[kCount][kTailRows][4 * kFormulaChunk] = {};
    FormulaOperand copies[kCount];
    const auto place = [&](int i, long row) {
      return operands[i].data + (top + row) * operands[i].row_bytes + col * step(i);
    };
    for (int i = 0; i < kCount; ++i) {
      copies[i] = {padded[i][0], sizeof(padded[i][0])};
      for (long row = 0; i < kInputs && row < rows; ++row) {
        __builtin_memcpy(padded[i][row], place(i, row), (step(i) == 0 ? 1 : count) * (is_wide(i) ? 4 : 2));
      }
    }
    run_chunks(copies, rows, kFormulaChunk);
    for (int i = kInputs; i < kCount; ++i) {
      for (long row = 0; row < rows; ++row) {
        __builtin_memcpy(place(i, row), padded[i][row], count * step(i));
      }
    }
  }
};

#endif

}  // namespace nybble::cpu
