#pragma once

#include "cuda/queue.h"
#include "cuda/views.h"

namespace nybble::cuda {

/// Fills `out`, which is in the orientation of the codes and may be larger, with the values of `q`.
void decode_into(const Queue& queue, const Encoded& q, Scaling scaling, const Matrix& out, bool undo_hadamard = false);

/// Fills the codes of `to` from those of `from`: as they are, or widened to E4M3. With `regrouped`, they also move from
/// the block scales of `from` to the line scales of `to`.
void recode_into(const Queue& queue, const Encoded& from, const Encoded& to, bool regrouped);

/// Fills the scales of `to` from those of `from`.
void rescale_into(const Queue& queue, const Encoded& from, const Encoded& to);

}  // namespace nybble::cuda
