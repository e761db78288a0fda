#include "comm/membership.h"

namespace nybble::comm {

struct Membership::Roster {
  std::atomic<int> size;
  std::array<std::atomic<int>, kMostRanks> processes;
  std::array<std::atomic<Status>, kMostRanks> statuses;

  static std::shared_ptr<Roster> of(Segment& segment) {
    static_assert(sizeof(Roster) <= kBytes);
    return std::reinterpret_pointer_cast<Roster>(segment.map(0, kBytes));
  }
};

std::shared_ptr<Segment> Membership::make_segment(int size) {
  if (size < 1 || size > kMostRanks) {
    throw ValueError("Venue: size is ", size, ", expected 1 to ", kMostRanks);
  }
  std::shared_ptr<Segment> segment = Segment::make();
  Roster::of(*segment)->size = size;
  return segment;
}

Membership::Membership(std::shared_ptr<Segment> segment, int rank, int size, CommunicatorOptions options)
    : segment_(std::move(segment)),
      roster_(Roster::of(*segment_)),
      rank_(rank),
      size_(size),
      options_(std::move(options)) {
  if (const int expected = roster_->size; size != expected) {
    throw ValueError("Communicator: size is ", size, ", expected ", expected, " like the venue's");
  }
  if (rank < 0 || rank >= size) {
    throw ValueError("Communicator: rank is ", rank, ", expected 0 to ", size - 1);
  }
  if (int nobody = 0; !roster_->processes[rank].compare_exchange_strong(nobody, process_id())) {
    throw ValueError("Communicator: rank is ", rank, ", which process ", nobody, " has taken");
  }
}

Membership::~Membership() {
  if (Status present = Status::kPresent; process_of(rank_) == process_id()) {  // and not a forked child
    roster_->statuses[rank_].compare_exchange_strong(present, Status::kLeft);
  }
}

int Membership::process_of(int peer) const { return roster_->processes[peer]; }

void Membership::give_up() const { roster_->statuses[rank_] = Status::kGaveUp; }

const char* Membership::why_gone(int peer) const {
  if (roster_->statuses[peer] == Status::kLeft) {
    return "has closed its communicator";
  }
  const int process = process_of(peer);
  return process != 0 && roster_->statuses[peer] == Status::kPresent && has_ended(process) ? "has ended" : nullptr;
}

void Membership::await(int first, int last, const std::function<Flag&(int)>& flag_of, std::uint32_t count,
                       Seconds timeout) const {
  const auto began = std::chrono::steady_clock::now();
  const auto is_missing = [&](int peer) { return !flag_of(peer).has_reached(count); };
  const auto check = [&] {
    if (options_.while_waiting) {
      options_.while_waiting();
    }
    // A rank may raise its flag and then go, so look at the flag last. One that gave up is seldom the one at fault.
    for (int peer = first; peer < last; ++peer) {
      if (const char* reason = is_missing(peer) ? why_gone(peer) : nullptr; reason != nullptr && is_missing(peer)) {
        throw CollectiveError("rank ", peer, " ", reason);
      }
    }
    std::string late;
    for (int peer = first; peer < last; ++peer) {
      if (roster_->statuses[peer] == Status::kGaveUp && is_missing(peer)) {
        throw CollectiveError("rank ", peer, " has given up after an error");
      }
      if (is_missing(peer)) {
        late.append(late.empty() ? "rank " : " and rank ").append(std::to_string(peer));
      }
    }
    if (!late.empty() && std::chrono::steady_clock::now() - began >= timeout) {
      throw CollectiveError(late.c_str(), " did not answer within ", timeout.count(), " s");
    }
  };
  for (int peer = first; peer < last; ++peer) {
    flag_of(peer).await(count, check);
  }
}

}  // namespace nybble::comm
