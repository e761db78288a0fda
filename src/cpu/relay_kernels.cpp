// Decodes and reduces messages, a frame at a time.
#include "cpu/relay.h"
#include "cpu/targets.h"
#include "nybble/numerics/hadamard.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/relay_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// One vector's worth of elements as floats. Bfloat16 is split into even and odd elements, which takes no shuffle.
template <class T>
struct Lanes {
  static constexpr bool kSplit = hwy::IsSame<T, BFloat16>();
  static constexpr Index kCount = 2 * kLanes;
  F32s first;
  F32s second;

  static HWY_INLINE Lanes load(const T* x) {
    if constexpr (kSplit) {
      const U32s pairs = hn::BitCast(kU32, hn::LoadU(kU16, pointer_cast<const u16>(x)));
      return {hn::BitCast(kF32, hn::ShiftLeft<16>(pairs)), hn::BitCast(kF32, hn::And(pairs, high_halves()))};
    } else {
      return {load_floats(x), load_floats(x + kLanes)};
    }
  }

  HWY_INLINE void store(T* out) const {
    if constexpr (kSplit) {
      const U32s pairs = hn::OrAnd(hn::ShiftRight<16>(rounded(first)), rounded(second), high_halves());
      hn::StoreU(hn::BitCast(kU16, pairs), kU16, pointer_cast<u16>(out));
    } else {
      store_floats(first, out, kLanes);
      store_floats(second, out + kLanes, kLanes);
    }
  }

 private:
  static HWY_INLINE U32s high_halves() { return hn::Set(kU32, 0xFFFF0000U); }

  /// A NaN needs no care: as a sum of bfloat16 it has nothing in its low half to carry.
  static HWY_INLINE U32s rounded(F32s v) {
    const U32s bits = hn::BitCast(kU32, v);
    return hn::Add(hn::Add(bits, hn::Set(kU32, 0x7FFF)), hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1)));
  }
};

/// `kSources` is 0 for any number. `count` is a multiple of `Lanes<T>::kCount`.
template <class T, std::size_t kSources>
HWY_INLINE void add_whole(const Relay& work, Index first, Index count) {
  const std::size_t sources = kSources != 0 ? kSources : work.sources.size();
  const std::byte* const* all = work.sources.data();
  const T* leading[] = {pointer_cast<const T>(all[0]), pointer_cast<const T>(all[1])};
  const bool averages = work.reduction.op == ReduceOp::kAvg;
  const F32s divisor = hn::Set(kF32, static_cast<float>(sources));
  T* values = pointer_cast<T>(work.values);
  T* message = pointer_cast<T>(work.message);
  for (Index i = first; i < first + count; i += Lanes<T>::kCount) {
    auto sum = Lanes<T>::load(leading[0] + i);
    for (std::size_t r = 1; r < sources; ++r) {
      const auto term = Lanes<T>::load((kSources == 2 ? leading[1] : pointer_cast<const T>(all[r])) + i);
      sum = {hn::Add(sum.first, term.first), hn::Add(sum.second, term.second)};
    }
    if (averages) {
      sum = {hn::Div(sum.first, divisor), hn::Div(sum.second, divisor)};
    }
    sum.store(values + i);
    if (message != nullptr) {
      sum.store(message + i);
    }
  }
}

void decode(const QuantizedMatrix& q, Scaling scaling, float* out) {
  for (Index col = 0; col < q.cols; col += kMaxDecodeWidth) {
    const Index cols = std::min(kMaxDecodeWidth, q.cols - col);
    decode_region(q, {0, col, 1, cols}, scaling, out + col, round_up(cols, kChunk));
  }
  for (Index start = 0; q.scheme.hadamard && start < q.cols; start += numerics::kHadamardRun) {
    numerics::inverse_hadamard(out + start);
  }
}

void decode_scaled(const QuantizedMatrix& q, float* out) { decode(q, Scaling::kAll, out); }

void read(const Relay& work, const std::byte* source, Index first, Index count, float* out) {
  const Wire& wire = work.from;
  if (wire.scheme != nullptr) {
    decode_scaled(frame_of(wire, source, work.count, first, count), out);
  } else if (wire.format) {
    auto* codes = pointer_cast<u8>(const_cast<std::byte*>(source)) + first;
    decode({.scheme = {.format = *wire.format}, .rows = 1, .cols = count, .codes = codes}, Scaling::kNone, out);
  } else {
    with_element_type(wire.dtype, [&]<class T>(T*) HWY_ATTR {
      for (Index i = 0; i < count; i += kLanes) {
        hn::Store(load_floats(pointer_cast<const T>(source) + first + i, count - i), kF32, out + i);
      }
    });
  }
}

template <class Combine>
HWY_INLINE void update(float* totals, const float* terms, Index count, const Combine& combine) {
  for (Index i = 0; i < count; i += kLanes) {
    hn::Store(combine(hn::Load(kF32, totals + i), hn::Load(kF32, terms + i)), kF32, totals + i);
  }
}

HWY_INLINE F32s to_float16(F32s v) { return widen<Float16>(narrow<Float16>(v)); }

void fold(Reduction reduction, float* totals, const float* terms, Index count) {
  if (reduction.op == ReduceOp::kMax || reduction.op == ReduceOp::kMin) {
    update(totals, terms, count, [is_max = reduction.op == ReduceOp::kMax](F32s total, F32s term) HWY_ATTR {
      return hn::IfThenElse(hn::Or(hn::IsNaN(term), is_max ? hn::Gt(term, total) : hn::Lt(term, total)), term, total);
    });
  } else if (reduction.in_float16) {
    update(totals, terms, count,
           [](F32s total, F32s term) HWY_ATTR { return to_float16(hn::Add(total, to_float16(term))); });
  } else {
    update(totals, terms, count, [](F32s total, F32s term) HWY_ATTR { return hn::Add(total, term); });
  }
}

void reduce(const Relay& work, Index first, Index count, float* out) {
  read(work, work.sources[0], first, count, out);
  if (work.reduction.in_float16) {
    update(out, out, count, [](F32s total, F32s) HWY_ATTR { return to_float16(total); });
  }
  for (const std::byte* source : work.sources.subspan(1)) {
    HWY_ALIGN float terms[kFrame];
    read(work, source, first, count, terms);
    fold(work.reduction, out, terms, count);
  }
  if (work.reduction.op == ReduceOp::kAvg) {
    const F32s divisor = hn::Set(kF32, static_cast<float>(work.sources.size()));
    update(out, out, count, [&](F32s total, F32s) HWY_ATTR { return hn::Div(total, divisor); });
  }
}

void store(const float* values, Index count, DType dtype, void* out) { write_row(values, count, dtype, out); }

void add_plain(const Relay& work, Index first, Index count) {
  const Index whole = count / (2 * kLanes) * (2 * kLanes);
  with_element_type(work.to.dtype, [&]<class T>(T*) HWY_ATTR {
    work.sources.size() == 2 ? add_whole<T, 2>(work, first, whole) : add_whole<T, 0>(work, first, whole);
  });
  if (whole != count) {
    HWY_ALIGN float tail[2 * kLanes];
    reduce(work, first + whole, count - whole, tail);
    for (std::byte* out : {work.values, work.message}) {
      if (out != nullptr) {
        store(tail, count - whole, work.to.dtype, out + work.to.bytes(first + whole));
      }
    }
  }
}

const RelayKernels& kernels() {
  static constexpr RelayKernels kKernels{add_plain, reduce, decode_scaled, store};
  return kKernels;
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

const RelayKernels& relay_kernels() { return NYBBLE_KERNEL(kernels)(); }

}  // namespace nybble::cpu
#endif
