// Rows of any element type, two vectors at a time. A kernel is one generic lambda, which is compiled twice: for whole
// pairs of bfloat16, and for everything else, where a well-predicted branch picks the type.
#if defined(NYBBLE_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_PAIRS_INL_H
#undef NYBBLE_PAIRS_INL_H
#else
#define NYBBLE_PAIRS_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

/// Goes after the parameters of a lambda that takes or gives vectors.
#define NYBBLE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

inline constexpr Index kPair = 2 * kLanes;

/// `kPair` neighbouring values.
struct Pair {
  F32s low;
  F32s high;
};

HWY_INLINE Pair pair_of(float x) { return {hn::Set(kF32, x), hn::Set(kF32, x)}; }
HWY_INLINE Pair operator+(Pair a, Pair b) { return {hn::Add(a.low, b.low), hn::Add(a.high, b.high)}; }
HWY_INLINE Pair operator-(Pair a, Pair b) { return {hn::Sub(a.low, b.low), hn::Sub(a.high, b.high)}; }
HWY_INLINE Pair operator*(Pair a, Pair b) { return {hn::Mul(a.low, b.low), hn::Mul(a.high, b.high)}; }
HWY_INLINE Pair mul_add(Pair a, Pair b, Pair c) {
  return {hn::MulAdd(a.low, b.low, c.low), hn::MulAdd(a.high, b.high, c.high)};
}

/// Reads at most `count` values, and pads with zeros.
template <class T>
HWY_INLINE Pair load_pair(const T* x, Index count = kPair) {
#if HWY_TARGET == HWY_AVX3_ZEN4
  if constexpr (hwy::IsSame<T, BFloat16>()) {  // one shuffle a vector, where widening and shifting take two
    const U16s words = count >= kPair ? hn::LoadU(kU16, pointer_cast<const u16>(x))
                                      : hn::LoadN(kU16, pointer_cast<const u16>(x), count);
    const auto spread = [&](u32 first) NYBBLE_LAMBDA {
      const U32s sources = hn::ShiftLeft<16>(hn::Iota(kU32, first));
      return F32s{_mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, sources.raw, words.raw))};
    };
    return {spread(0), spread(kLanes)};
  }
#endif
  return {load_floats(x, count), load_floats(x + kLanes, count - kLanes)};
}

/// Writes at most `count` values. Subnormal bfloat16 may become zero.
template <class T>
HWY_INLINE void store_pair(Pair values, T* out, Index count = kPair) {
#if HWY_TARGET == HWY_AVX3_ZEN4
  if constexpr (hwy::IsSame<T, BFloat16>()) {
    const hn::ScalableTag<BFloat16> tag;
    store_up_to(hn::BitCast(kU16, hn::OrderedDemote2To(tag, values.low, values.high)), kU16, pointer_cast<u16>(out),
                count);
    return;
  }
#endif
  store_floats(values.low, out, count);
  if (count > kLanes) {
    store_floats(values.high, out + kLanes, count - kLanes);
  }
}

/// One row of a matrix whose columns are contiguous.
struct Row {
  Row(const Matrix& x, Index row, Index col = 0) : data(x.at(row, col)), dtype(x.dtype) {}

  template <class T>
  [[nodiscard]] T* at(Index col) const {
    return pointer_cast<T>(data) + col;
  }

  std::byte* data;
  DType dtype;
};

/// A place in rows that are all bfloat16, with a whole pair left.
struct WholeBFloat16 {
  Index col;

  [[nodiscard]] HWY_INLINE Pair load(Row x) const { return load_pair(x.at<BFloat16>(col)); }
  HWY_INLINE void store(Pair values, Row out) const { store_pair(values, out.at<BFloat16>(col)); }
  HWY_INLINE void prefetch(Row x) const { __builtin_prefetch(x.at<BFloat16>(col)); }
  [[nodiscard]] static HWY_INLINE Pair inside(Pair values) { return values; }
};

/// A place in rows of any type, with `count` elements left. Loads give zeros past those.
struct AnyPlace {
  Index col;
  Index count;

  [[nodiscard]] HWY_INLINE Pair load(Row x) const {
    if (HWY_UNLIKELY(count < kPair)) {
      return kInlineTail && x.dtype == DType::kBFloat16 ? load_pair(x.at<BFloat16>(col), count)
                                                        : load_last(x, col, count);
    }
    Pair values;
    with_element_type(x.dtype, [&]<class T>(T*) NYBBLE_LAMBDA { values = load_pair(x.at<T>(col)); });
    return values;
  }

  HWY_INLINE void store(Pair values, Row out) const {
    if (HWY_UNLIKELY(count < kPair)) {
      kInlineTail&& out.dtype == DType::kBFloat16 ? store_pair(values, out.at<BFloat16>(col), count)
                                                  : store_last(values.low, values.high, out, col, count);
      return;
    }
    with_element_type(out.dtype, [&]<class T>(T*) NYBBLE_LAMBDA { store_pair(values, out.at<T>(col)); });
  }

  HWY_INLINE void prefetch(Row x) const {
    const Index size = size_of(x.dtype);
    __builtin_prefetch(x.data + col * size);
    __builtin_prefetch(x.data + (col + kLanes) * size);
  }

  /// `values`, with zeros past the end of the row.
  [[nodiscard]] HWY_INLINE Pair inside(Pair values) const {
    if (HWY_LIKELY(count >= kPair)) {
      return values;
    }
    return {hn::IfThenElseZero(hn::FirstN(kF32, count), values.low),
            hn::IfThenElseZero(hn::FirstN(kF32, std::max<Index>(count - kLanes, 0)), values.high)};
  }

 private:
  /// Where the last bfloat16 of a row take one masked instruction. Any other tail is too much code to repeat.
  static constexpr bool kInlineTail = HWY_TARGET == HWY_AVX3_ZEN4;

  static HWY_NOINLINE Pair load_last(Row x, Index col, Index count) {
    Pair values;
    with_element_type(x.dtype, [&]<class T>(T*) NYBBLE_LAMBDA { values = load_pair(x.at<T>(col), count); });
    return values;
  }

  static HWY_NOINLINE void store_last(F32s low, F32s high, Row out, Index col, Index count) {
    with_element_type(out.dtype, [&]<class T>(T*) NYBBLE_LAMBDA { store_pair({low, high}, out.at<T>(col), count); });
  }
};

template <class... Rows>
bool all_bfloat16(const Rows&... rows) {
  return ((rows.dtype == DType::kBFloat16) && ...);
}

/// Calls `body(place)` for each pair of `cols` columns. `bfloat16` says that every row that it touches has that type.
template <class Body>
HWY_INLINE void for_each_pair(Index cols, bool bfloat16, const Body& body) {
  Index col = 0;
  for (const Index whole = bfloat16 ? cols / kPair * kPair : 0; col < whole; col += kPair) {
    body(WholeBFloat16{col});
  }
  for (; col < cols; col += kPair) {
    body(AnyPlace{col, cols - col});
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
