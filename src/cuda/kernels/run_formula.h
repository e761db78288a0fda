// A user's formula as a source of the quantizer's tiles, or with a plain result alone one octet a thread.
#pragma once

#include "cuda/kernels/formula_arguments.h"
#include "cuda/kernels/produce.h"

namespace nybble::cuda {

template <>
inline constexpr int kResidentBlocks<FormulaConfig> = kResidentBlocks<ProduceConfig>;

/// An octet of codes, which share a scale.
template <Encoding kEncoding>
struct CodeOctet {
  u32 words[2];  ///< one code a byte, or if packed all eight in the first
  float scale;

  template <bool kWhole>
  static NYBBLE_DEVICE CodeOctet load(const QuantizedView& q, i64 row, i64 col) {
    constexpr bool kPacked = kEncoding.is_packed();
    constexpr int kBits = kPacked ? 4 : 8;
    const u8* codes = q.codes + row * q.pitch;
    u64 bits = 0;
    if constexpr (kWhole) {
      bits = kPacked ? *reinterpret_cast<const u32*>(codes + col / 2) : *reinterpret_cast<const u64*>(codes + col);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet && !kWhole; ++i) {
      bits |= col + i < q.depth ? u64{load_code<kPacked>(codes, col + i)} << (i * kBits) : 0;
    }
    const float scale = with_global<kEncoding>(q, row, load_scale<kEncoding>(q, row, col < q.depth ? col : 0));
    return {{static_cast<u32>(bits), static_cast<u32>(bits >> 32)}, scale};
  }

  NYBBLE_DEVICE float operator[](int i) const {
    const u32 nibbles = words[0] >> (i / 2 * 8);
    const u32 pair =
        kEncoding.is_packed() ? (nibbles & 0xFU) | (nibbles & 0xF0U) << 4 : words[i / 4] >> (i / 2 % 2 * 16);
    float values[2];
    decode_pair<static_cast<Format>(kEncoding.format)>(pair, values[0], values[1]);
    return values[i % 2] * scale;
  }
};

/// An octet whose columns are not contiguous. With `kShared` they are all one value.
template <int kDType, bool kShared>
struct StridedOctet {
  float values[kShared ? 1 : kOctet];

  static NYBBLE_DEVICE StridedOctet load(const PlainView& x, i64 col) {
    StridedOctet octet;
    NYBBLE_UNROLL
    for (int i = 0; i < (kShared ? 1 : kOctet); ++i) {
      octet.values[i] = load_value<kDType>(x, 0, kShared || col + i >= x.cols ? 0 : col + i);
    }
    return octet;
  }

  NYBBLE_DEVICE float operator[](int i) const { return values[kShared ? 0 : i]; }
};

/// `indices` are the row's in each of its dimensions.
template <FormulaConfig kConfig, int kInput, bool kWhole>
NYBBLE_DEVICE auto load_input(const FormulaInput& in, i64 row, const i64* indices, i64 col) {
  constexpr int kDType = kConfig.inputs[kInput].dtype;
  constexpr int kColStride = kConfig.inputs[kInput].col_stride;
  if constexpr (kDType == kCodes) {
    constexpr Encoding kEncoding = kConfig.inputs[kInput].encoding;
    return CodeOctet<kEncoding>::template load<kWhole>(in.q, row, col);
  } else {
    PlainView x = in.plain;
    NYBBLE_UNROLL
    for (int d = 0; d < kConfig.row_rank; ++d) {
      x.data = static_cast<u8*>(x.data) + indices[d] * in.strides[d] * element_bytes(kDType);
    }
    if constexpr (kColStride == 1) {
      return Octet<kDType>::template load<kWhole>(x, 0, col);
    } else {
      return StridedOctet<kDType, kColStride == 0>::load(x, col);
    }
  }
}

/// An octet of each input from `kInput` on.
template <FormulaConfig kConfig, bool kWhole, int kInput = 0, bool kIsPastLast = kInput == kConfig.count>
struct InputOctets {
  decltype(load_input<kConfig, kInput, kWhole>({}, 0, nullptr, 0)) first;
  [[no_unique_address]] InputOctets<kConfig, kWhole, kInput + 1> rest;

  NYBBLE_DEVICE void load(const FormulaArguments& in, i64 row, const i64* indices, i64 col) {
    first = load_input<kConfig, kInput, kWhole>(in.inputs[kInput], row, indices, col);
    if constexpr (kInput + 1 < kConfig.count) {
      rest.load(in, row, indices, col);
    }
  }

  NYBBLE_DEVICE void column(int i, float* values) const {
    values[kInput] = first[i];
    if constexpr (kInput + 1 < kConfig.count) {
      rest.column(i, values);
    }
  }
};

template <FormulaConfig kConfig, bool kWhole, int kInput>
struct InputOctets<kConfig, kWhole, kInput, true> {};

/// A source in the manner of sources.h.
template <FormulaConfig kConfig, bool kWhole>
class FormulaSource {
 public:
  using Fetched = InputOctets<kConfig, kWhole>;

  static NYBBLE_DEVICE bool is_whole(const FormulaArguments& in, i64 col) {
    return in.aligned != 0 && col - (is_of_second(in, col) ? in.split : 0) + kOctet <= in.cols;
  }

  NYBBLE_DEVICE FormulaSource(const FormulaArguments& in, i64 col)
      : in_(in), of_second_(is_of_second(in, col)), col_(of_second_ ? col - in.split : col) {}

  [[nodiscard]] NYBBLE_DEVICE Fetched fetch(i64 row) const {
    i64 indices[kConfig.row_rank];
    indices[0] = row;
    NYBBLE_UNROLL
    for (int d = kConfig.row_rank - 1; d > 0; --d) {
      indices[d] = indices[0] % in_.sizes[d];
      indices[0] /= in_.sizes[d];
    }
    Fetched fetched;
    fetched.load(in_, row, indices, col_);
    return fetched;
  }

  NYBBLE_DEVICE void compute(const Fetched& fetched, Floats& values) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      float inputs[kConfig.count];
      float results[kConfig.results];
      fetched.column(i, inputs);
      formula::evaluate(inputs, results);
      values[i] = of_second_ ? results[kConfig.results - 1] : results[0];
    }
  }

 private:
  static NYBBLE_DEVICE bool is_of_second(const FormulaArguments& in, i64 col) {
    return kConfig.results == 2 && col >= in.split;
  }

  const FormulaArguments& in_;
  bool of_second_;
  i64 col_;
};

template <FormulaConfig kConfig, bool kWhole>
NYBBLE_DEVICE void store_octet(const FormulaArguments& in, const PlainView& out, i64 row, i64 col) {
  const FormulaSource<kConfig, kWhole> source(in, col);
  Floats values;
  source.compute(source.fetch(row), values);
  Octet<kConfig.produce.quantize.dtype>::rounded(values).template store<kWhole>(out, row, col);
}

template <FormulaConfig kConfig>
NYBBLE_DEVICE void run_formula(const FormulaConfig::Arguments& arguments) {
  constexpr ProduceConfig kProduce = kConfig.produce;
  using Whole = FormulaSource<kConfig, true>;
  if constexpr (kProduce.keeps_tile()) {
    produce_from<kProduce, Whole, FormulaSource<kConfig, false>>(arguments.source, arguments.produce);
  } else {
    const PlainView& out = arguments.produce.quantize.x;
    const i64 octets = (out.cols + kOctet - 1) / kOctet;
    const i64 row = out.rows == 1 && global_thread_index() < octets ? 0 : global_thread_index() / octets;
    const i64 col = (global_thread_index() - row * octets) * kOctet;
    if (row >= out.rows) {
      return;
    }
    Whole::is_whole(arguments.source, col) && Octet<kProduce.quantize.dtype>::is_whole(out, col)
        ? store_octet<kConfig, true>(arguments.source, out, row, col)
        : store_octet<kConfig, false>(arguments.source, out, row, col);
  }
}

}  // namespace nybble::cuda
