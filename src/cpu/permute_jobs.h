// What the CPU's permutation kernels work from.
#pragma once

#include <span>

#include "core/permutation.h"

namespace nybble::cpu {

/// One link that leads somewhere, or a row that none leads to.
struct Move {
  static constexpr Index kNoToken = -1;
  Index token = kNoToken;
  std::int32_t row = 0;
  std::int32_t slot = 0;
};

/// Calls `body(move)` for each link of `token` that leads somewhere.
template <class Body>
void for_each_move(const RowExchange& job, Index token, const Body& body) {
  const Index slots = job.routes.slots;
  const bool reads_slots = job.weights != nullptr || job.dots != nullptr;
  for (const Link link : std::span(job.routes.links + token * slots, slots)) {
    if (link.slot < 0) {
      return;
    }
    if (link.row >= 0 && link.row < job.rows.rows && (link.slot < slots || !reads_slots)) {
      body(Move{token, link.row, link.slot});
    }
  }
}

inline float weight_of(const RowExchange& job, Move move) {
  return job.weights != nullptr ? job.weights[move.token * job.routes.slots + move.slot] : 1;
}

struct Term {
  const std::byte* row;
  float weight;
};

}  // namespace nybble::cpu
