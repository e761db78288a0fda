#include "comm/transport.h"

namespace nybble::comm {
namespace {

constexpr Index kAlignment = 256;

Index stride_of(const Transport& transport, const Round& round) {
  return round.is_shared ? 0 : transport.capacity() / transport.size() / kAlignment * kAlignment;
}

}  // namespace

void SlotTransport::open(Round& round) {
  reply_ = round.is_reply && replies_in_place() ? round.outbox[1 - rank()] : nullptr;
  if (reply_ != nullptr) {
    std::ranges::fill(round.outbox, const_cast<std::byte*>(round.inbox[1 - rank()]));
    return;
  }
  std::byte* own = slot(rank(), next_round_);
  const Index stride = stride_of(*this, round);
  for (int peer = 0; peer < size(); ++peer) {
    round.outbox[peer] = own + peer * stride;
  }
}

void SlotTransport::exchange(Round& round) {
  const std::uint32_t current = next_round_++;
  const Index offset = rank() * stride_of(*this, round);
  for (int peer = 0; peer < size(); ++peer) {
    round.inbox[peer] = reply_ != nullptr ? reply_ : slot(peer, current) + offset;
  }
  synchronize(current);
}

std::vector<std::byte> gather_bytes(Transport& transport, std::span<const std::byte> bytes) {
  Round round(transport.size());
  round.is_shared = true;
  std::ranges::fill(round.sent, std::ssize(bytes));
  round.received = round.sent;
  transport.open(round);
  std::ranges::copy(bytes, round.outbox[0]);
  transport.exchange(round);
  std::vector<std::byte> all;
  for (const std::byte* message : round.inbox) {
    all.insert(all.end(), message, message + bytes.size());
  }
  return all;
}

std::string attempt(Transport& transport, const std::function<void()>& step) {
  Text failure;
  try {
    step();
  } catch (const Error& error) {
    failure = Text("on rank " + std::to_string(transport.rank()) + ", " + error.what());
  }
  for (const Text& other : gather_one(transport, failure)) {
    if (std::string reason = other.str(); !reason.empty()) {
      return reason;
    }
  }
  return {};
}

}  // namespace nybble::comm
