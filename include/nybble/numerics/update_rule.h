// An optimizer's step, as a kernel on any device takes it.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble {

/// The tensors of one parameter.
struct UpdateEntry {
  enum Role : numerics::u8 { kValues, kGradient, kFirstMoment, kSecondMoment, kRoundedCopy, kRoles };
  void* tensors[kRoles];  ///< null if absent
  long long count;
  numerics::u8 dtypes[kRoles];  ///< nybble::DType
};

/// One step of Adam or of SGD, with all that does not depend on an element worked out:
///   g = gradient * `gradient_scale` + `decay_into_gradient` * p
///   m = `first_kept` * m + `first_added` * g, and v likewise from g^2
///   p = `values_kept` * p - `rate` * d
/// where d is m / (sqrt(v) * `root_scale` + `epsilon`) for Adam, and g + `look_ahead` * m or else m for SGD.
struct UpdateRule {
  float gradient_scale;
  float decay_into_gradient;
  float first_kept;
  float first_added;
  float second_kept;
  float second_added;
  float root_scale;
  float epsilon;
  float look_ahead;
  float values_kept;
  float rate;
};

}  // namespace nybble
