#pragma once

#include "comm/membership.h"
#include "comm/transport.h"

namespace nybble::comm {

/// Slots in a segment, small enough to stay in cache. A call's signature shares a cache line with each slot's flag, so
/// comparing it costs nothing.
class SharedMemory final : public SlotTransport {
 public:
  explicit SharedMemory(std::shared_ptr<Membership> membership);

  [[nodiscard]] const std::shared_ptr<Membership>& membership() const { return membership_; }

  [[nodiscard]] Index capacity() const override { return capacity_; }
  [[nodiscard]] Index latency_bytes() const override { return 16 << 10; }
  /// A cache line then crosses between two cores once each way, and is never shared.
  [[nodiscard]] bool replies_in_place() const override { return size() == 2; }
  void begin(const Context& /*ctx*/, const Signature& call) override { call_ = call; }

 private:
  struct Head;

  [[nodiscard]] Head& head(int rank, std::uint32_t round) const;
  [[nodiscard]] std::byte* slot(int rank, std::uint32_t round) const override;
  void synchronize(std::uint32_t round) override;
  void refuse(std::uint32_t round) const;

  std::shared_ptr<Membership> membership_;
  Index capacity_;
  Index stride_;
  std::shared_ptr<std::byte> memory_;
  Signature call_;
};

}  // namespace nybble::comm
