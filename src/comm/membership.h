// Who is in a segment, and what has become of them.
#pragma once

#include "comm/flag.h"
#include "comm/host.h"

namespace nybble::comm {

/// One rank's place, which it leaves when its communicator and all its channels are gone.
class Membership {
 public:
  static constexpr int kMostRanks = 1024;
  /// Of the start of a segment.
  static constexpr Index kBytes = 64 << 10;

  /// Throws ValueError unless `size` is from 1 to `kMostRanks`.
  static std::shared_ptr<Segment> make_segment(int size);

  /// Throws ValueError if the segment is for another size, or if the rank is taken.
  Membership(std::shared_ptr<Segment> segment, int rank, int size, CommunicatorOptions options);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  [[nodiscard]] Segment& segment() const { return *segment_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Seconds timeout() const { return options_.timeout; }
  [[nodiscard]] int process_of(int peer) const;

  /// Tells the others not to wait for this rank.
  void give_up() const;

  /// Waits until `flag_of(peer)` has reached `count` for each peer from `first` to before `last`. Throws
  /// CollectiveError, naming the peer, if one cannot come or `timeout` passes.
  void await(int first, int last, const std::function<Flag&(int)>& flag_of, std::uint32_t count, Seconds timeout) const;

 private:
  struct Roster;
  enum class Status : std::uint8_t { kPresent, kGaveUp, kLeft };

  [[nodiscard]] const char* why_gone(int peer) const;

  std::shared_ptr<Segment> segment_;
  std::shared_ptr<Roster> roster_;
  int rank_;
  int size_;
  CommunicatorOptions options_;
};

}  // namespace nybble::comm
