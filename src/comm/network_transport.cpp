#include "comm/network_transport.h"

namespace nybble::comm {

NetworkTransport::NetworkTransport(std::shared_ptr<Network> network, Seconds timeout)
    : Transport(network->rank(), network->size()), network_(std::move(network)), timeout_(timeout) {}

void NetworkTransport::begin(const Context& ctx, const Signature& call) {
  ctx_ = ctx;
  if (ctx.device.type == Device::Type::kCpu) {
    check_agreement(gather_one(*this, call));
  }
}

void NetworkTransport::end() noexcept { next_outbox_ = outbox_ = inbox_ = {}; }

Tensor NetworkTransport::lay_out(std::span<const Index> bytes, bool overlapping,
                                 std::vector<Network::Extent>& extents) const {
  constexpr Index kAlignment = 64;
  Index total = kAlignment;
  extents.clear();
  for (Index offset = 0; const Index length : bytes) {
    extents.push_back({offset, length});
    total = std::max(total, offset + length);
    offset += overlapping ? 0 : round_up(length, kAlignment);
  }
  extents[rank()].bytes = 0;
  return ctx_.empty({total}, DType::kUInt8);
}

void NetworkTransport::open(Round& round) {
  next_outbox_ = lay_out(round.sent, round.is_shared, sends_);
  for (int peer = 0; peer < size(); ++peer) {
    round.outbox[peer] = next_outbox_.as<std::byte>() + sends_[peer].offset;
  }
}

void NetworkTransport::exchange(Round& round) {
  outbox_ = std::move(next_outbox_);
  inbox_ = {};
  inbox_ = lay_out(round.received, false, receives_);
  if (size() > 1) {
    network_->exchange(ctx_, outbox_, sends_, inbox_, receives_, timeout_);
  }
  for (int peer = 0; peer < size(); ++peer) {
    round.inbox[peer] = peer == rank() ? round.outbox[peer] : inbox_.as<std::byte>() + receives_[peer].offset;
  }
}

}  // namespace nybble::comm
