#include "cpu/interruption.h"

namespace nybble::cpu {
namespace {

// Python's heartbeat may wait 5 ms for the interpreter's lock, so it must be rare.
constexpr std::chrono::milliseconds kPeriod{200};

std::atomic<Heartbeat> process_heartbeat{nullptr};

}  // namespace

void set_heartbeat(Heartbeat heartbeat) { process_heartbeat = heartbeat; }

void Interruption::request() {
  if (!is_requested_.exchange(true)) {
    cause_ = std::current_exception();
  }
}

void Interruption::listen() {
  heartbeat_ = process_heartbeat;
  listener_ = std::this_thread::get_id();
  next_beat_ = std::chrono::steady_clock::now() + kPeriod;
}

void Interruption::beat() {
  if (std::this_thread::get_id() != listener_ || is_requested_ || std::chrono::steady_clock::now() < next_beat_) {
    return;
  }
  try {
    heartbeat_();
  } catch (...) {
    request();
  }
  next_beat_ = std::chrono::steady_clock::now() + kPeriod;
}

}  // namespace nybble::cpu
