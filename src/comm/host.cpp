#include "comm/host.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <filesystem>
#include <random>
#include <system_error>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace nybble::comm {

int process_id() { return getpid(); }
void close_descriptor(int descriptor) { close(descriptor); }
Segment::~Segment() { close(descriptor_); }

#ifdef __linux__
namespace {

std::string last_error() { return std::generic_category().message(errno); }

/// The segment at `address` that this process has open, or else the one that `make` gives.
std::shared_ptr<Segment> find_or(const std::string& address, const std::function<int()>& make) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Segment>> segments;
  const std::scoped_lock lock(mutex);
  std::erase_if(segments, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Segment> segment = segments[address].lock();
  if (!segment) {
    segments[address] = segment = std::make_shared<Segment>(make(), address);
  }
  return segment;
}

int open_process(int process) { return static_cast<int>(syscall(SYS_pidfd_open, process, 0)); }

}  // namespace

std::shared_ptr<Segment> Segment::make() {
  std::random_device random;
  std::string name = "nybble";
  for (int i = 0; i < 4; ++i) {
    name.append("-").append(std::to_string(random()));
  }
  const int descriptor = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (descriptor < 0 || fchmod(descriptor, S_IRUSR | S_IWUSR) != 0) {
    const std::string reason = last_error();
    close(descriptor);
    throw CollectiveError("cannot make shared memory: ", reason);
  }
  return find_or(name + "@/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor),
                 [&] { return descriptor; });
}

std::shared_ptr<Segment> Segment::open(const std::string& address) {
  return find_or(address, [&] {
    // On another host that path may well exist, but it cannot lead to this name.
    const std::size_t at = address.find('@');
    const std::string path = address.substr(at + 1);
    std::error_code error;
    if (!path.starts_with("/proc/") ||
        std::filesystem::read_symlink(path, error) != "/memfd:" + address.substr(0, at) + " (deleted)") {
      throw CollectiveError("address '", address, "' is not that of a living Venue of this user on this host");
    }
    const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0) {
      throw CollectiveError("cannot open the shared memory at ", path, ": ", last_error());
    }
    return descriptor;
  });
}

std::shared_ptr<std::byte> Segment::map(Index offset, Index bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<std::byte> mapping = mappings_[{offset, bytes}].lock();
  if (mapping) {
    return mapping;
  }
  int status = 0;
  do {
    status = fallocate(descriptor_, 0, offset, bytes);
  } while (status != 0 && errno == EINTR);
  void* data = status == 0 ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset) : MAP_FAILED;
  if (data == MAP_FAILED) {
    throw CollectiveError("cannot get ", bytes, " bytes of shared memory: ", last_error());
  }
  mapping.reset(static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); });
  mappings_[{offset, bytes}] = mapping;
  return mapping;
}

void Segment::discard(Index offset, Index bytes) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

bool has_ended(int process) {
  pollfd watch{open_process(process), POLLIN, 0};
  if (watch.fd < 0) {
    return errno == ESRCH;
  }
  const bool ended = poll(&watch, 1, 0) > 0;
  close(watch.fd);
  return ended;
}

int borrow_descriptor(int process, int descriptor) {
  const int owner = open_process(process);
  const auto copy = static_cast<int>(owner < 0 ? owner : syscall(SYS_pidfd_getfd, owner, descriptor, 0));
  const std::string reason = last_error();
  close(owner);
  if (copy < 0) {
    throw DeviceError("cannot copy a file descriptor of process ", process, ": ", reason);
  }
  return copy;
}

void sleep_on(const std::atomic<std::uint32_t>& word, std::uint32_t seen, Seconds longest) {
  const std::int64_t nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(longest).count();
  const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit);
}

void wake_all(const std::atomic<std::uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

#else

std::shared_ptr<Segment> Segment::make() { throw CollectiveError("shared memory between ranks needs Linux"); }
std::shared_ptr<Segment> Segment::open(const std::string&) { return make(); }
// Without a segment, nothing reaches these.
std::shared_ptr<std::byte> Segment::map(Index, Index) { return {}; }
void Segment::discard(Index, Index) const {}
bool has_ended(int) { return false; }
int borrow_descriptor(int, int) { return -1; }
void sleep_on(const std::atomic<std::uint32_t>&, std::uint32_t, Seconds) {}
void wake_all(const std::atomic<std::uint32_t>&) {}

#endif

}  // namespace nybble::comm
