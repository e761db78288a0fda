// Memory bounds an optimizer, so one loop serves every mix of types: the branches on them cost nothing beside it.
#include "core/optimizer.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Elements. The hardware alone does not keep this many streams fed across the ends of pages.
constexpr Index kLookAhead = 512;

/// Updates the `count` elements from `at` on, which are at most a vector.
template <bool kIsAdam>
HWY_INLINE void update_vector(const UpdateEntry& entry, const UpdateRule& rule, Index at, Index count) {
  const auto load = [&](UpdateEntry::Role role) NYBBLE_LAMBDA {
    F32s values;
    with_element_type(DType{entry.dtypes[role]}, [&]<class T>(T*) NYBBLE_LAMBDA {
      const T* x = static_cast<const T*>(entry.tensors[role]) + at;
      hwy::Prefetch(x + kLookAhead);
      values = load_floats(x, count);
    });
    return values;
  };
  const auto store = [&](UpdateEntry::Role role, F32s values) NYBBLE_LAMBDA {
    with_element_type(DType{entry.dtypes[role]}, [&]<class T>(T*) NYBBLE_LAMBDA {
      store_floats(values, static_cast<T*>(entry.tensors[role]) + at, count);
    });
  };
  const auto all = [](float x) HWY_ATTR { return hn::Set(kF32, x); };

  const F32s values = load(UpdateEntry::kValues);
  F32s gradient = load(UpdateEntry::kGradient) * all(rule.gradient_scale);
  if (rule.decay_into_gradient != 0) {
    gradient += values * all(rule.decay_into_gradient);
  }
  F32s direction = gradient;
  if (kIsAdam || entry.tensors[UpdateEntry::kFirstMoment] != nullptr) {
    direction = load(UpdateEntry::kFirstMoment) * all(rule.first_kept) + gradient * all(rule.first_added);
    if constexpr (kIsAdam) {
      const F32s second =
          load(UpdateEntry::kSecondMoment) * all(rule.second_kept) + gradient * all(rule.second_added) * gradient;
      store(UpdateEntry::kFirstMoment, direction);
      store(UpdateEntry::kSecondMoment, second);
      direction /= hn::Sqrt(second) * all(rule.root_scale) + all(rule.epsilon);
    } else {
      store(UpdateEntry::kFirstMoment, direction);
      direction = rule.look_ahead != 0 ? gradient + direction * all(rule.look_ahead) : direction;
    }
  }
  const F32s updated = values * all(rule.values_kept) - direction * all(rule.rate);
  store(UpdateEntry::kValues, updated);
  if (entry.tensors[UpdateEntry::kRoundedCopy] != nullptr) {
    store(UpdateEntry::kRoundedCopy, updated);
  }
}

/// The copies of `entry` and `rule` can stay in registers, since no store may alias them.
template <bool kIsAdam>
HWY_INLINE void update_range(const UpdateEntry entry, const UpdateRule rule, Index at, Index end) {
  for (; at + kLanes <= end; at += kLanes) {
    update_vector<kIsAdam>(entry, rule, at, kLanes);
  }
  if (at < end) {
    update_vector<kIsAdam>(entry, rule, at, end - at);
  }
}

void update_piece(const UpdateEntry& entry, const UpdateRule& rule, bool is_adam, Index first, Index end) {
  is_adam ? update_range<true>(entry, rule, first, end) : update_range<false>(entry, rule, first, end);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void update_parameters(const Context& ctx, std::span<const UpdateEntry> entries, const UpdateRule& rule, bool is_adam) {
  constexpr Index kPieceElements = 16384;
  std::vector<std::pair<const UpdateEntry*, Index>> pieces;
  double elements = 0;
  for (const UpdateEntry& entry : entries) {
    for (Index first = 0; first < entry.count; first += kPieceElements) {
      pieces.emplace_back(&entry, first);
    }
    elements += static_cast<double>(entry.count);
  }
  auto* kernel = NYBBLE_KERNEL(update_piece);
  parallel_for(threads_for(ctx, elements), std::ssize(pieces), [&](Index index, int) {
    const auto [entry, first] = pieces[index];
    kernel(*entry, rule, is_adam, first, std::min<Index>(first + kPieceElements, entry->count));
  });
}

}  // namespace nybble::cpu
#endif
