#include "comm/shared_memory.h"

#include "core/relay.h"

namespace nybble::comm {
namespace {

constexpr Index kLeastCapacity = 512 << 10;

}  // namespace

struct alignas(128) SharedMemory::Head {
  Flag filled;
  Signature call;
};

SharedMemory::SharedMemory(std::shared_ptr<Membership> membership)
    : SlotTransport(membership->rank(), membership->size()),
      membership_(std::move(membership)),
      capacity_(std::max<Index>(kLeastCapacity, size() * kFrame * sizeof(float))),
      stride_(sizeof(Head) + capacity_),
      memory_(membership_->segment().map(Membership::kBytes, stride_ * 2 * size())) {}

SharedMemory::Head& SharedMemory::head(int rank, std::uint32_t round) const {
  return *static_cast<Head*>(static_cast<void*>(memory_.get() + (2 * rank + round % 2) * stride_));
}

std::byte* SharedMemory::slot(int rank, std::uint32_t round) const {
  return static_cast<std::byte*>(static_cast<void*>(&head(rank, round) + 1));
}

void SharedMemory::synchronize(std::uint32_t round) {
  Head& own = head(rank(), round);
  own.call = call_;
  own.filled.raise(round);
  int peer = 0;
  while (peer < size() && (peer == rank() || head(peer, round).filled.spin_until(round))) {
    ++peer;
  }
  own.filled.wake();
  if (peer < size()) {
    membership_->await(
        peer, size(), [&](int other) -> Flag& { return head(other, round).filled; }, round, membership_->timeout());
  }
  for (peer = 0; peer < size(); ++peer) {
    if (peer != rank() && head(peer, round).call != call_) {
      refuse(round);
    }
  }
}

void SharedMemory::refuse(std::uint32_t round) const {
  std::vector<Signature> calls(size());
  for (int peer = 0; peer < size(); ++peer) {
    calls[peer] = head(peer, round).call;
  }
  check_agreement(calls);
}

}  // namespace nybble::comm
