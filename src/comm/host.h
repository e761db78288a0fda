// All that collectives need of the operating system. Off Linux, making or opening a segment throws.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "core/arithmetic.h"
#include "nybble/communicator.h"

namespace nybble::comm {

/// A sparse file in memory, with mode 0600 and no name. Others open it through its maker's entry in /proc.
class Segment {
 public:
  /// Both throw CollectiveError if they fail. The threads of a process share one Segment and its mappings, which also
  /// lets a race detector follow them.
  static std::shared_ptr<Segment> make();
  static std::shared_ptr<Segment> open(const std::string& address);

  Segment(int descriptor, std::string address) : descriptor_(descriptor), address_(std::move(address)) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] const std::string& address() const { return address_; }

  /// Reserves the memory too, so that a shortage is an error here and not a signal later. It starts as zeros.
  /// `offset` is a multiple of any page size.
  std::shared_ptr<std::byte> map(Index offset, Index bytes);
  void discard(Index offset, Index bytes) const;

 private:
  int descriptor_;
  std::string address_;
  std::mutex mutex_;
  std::map<std::pair<Index, Index>, std::weak_ptr<std::byte>> mappings_;
};

int process_id();
/// True for a zombie too. False if the system cannot say.
bool has_ended(int process);
/// A copy of another process's file descriptor, and the way to close one. The first throws DeviceError if it fails.
int borrow_descriptor(int process, int descriptor);
void close_descriptor(int descriptor);

/// Sleeps if `word` is still `seen`, until it is woken or `longest` has passed.
void sleep_on(const std::atomic<std::uint32_t>& word, std::uint32_t seen, Seconds longest);
void wake_all(const std::atomic<std::uint32_t>& word);

}  // namespace nybble::comm
