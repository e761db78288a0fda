#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstdio>
#include <mutex>
#include <new>
#include <vector>

#include "core/arithmetic.h"
#include "nybble/context.h"

namespace nybble {
namespace {

#ifdef NYBBLE_SANITIZED
constexpr std::size_t kSmallestCached = SIZE_MAX;  // AddressSanitizer guards only what malloc gives
#else
constexpr std::size_t kSmallestCached = std::size_t{128} << 10;  // malloc itself reuses anything smaller
#endif
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kFirstLimit = std::size_t{256} << 20;
constexpr std::size_t kMostBlocks = 4096;

/// Names the size, and needs no memory to do so.
class OutOfMemory final : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::size_t bytes) {
    static_cast<void>(std::snprintf(message_.data(), message_.size(), "cannot allocate %zu bytes", bytes));
  }
  [[nodiscard]] const char* what() const noexcept override { return message_.data(); }

 private:
  std::array<char, 48> message_{};
};

// Eight sizes to each doubling, so that a block serves requests near its own when token counts vary.
std::size_t size_class(std::size_t bytes) {
  return round_up(static_cast<Index>(bytes), static_cast<Index>(std::bit_floor(bytes) / 8));
}

std::size_t class_index(std::size_t size) { return std::bit_width(size) * 8 + size / (std::bit_floor(size) / 8) % 8; }

/// Null if the system has no such block.
void* map_block(std::size_t bytes) {
  const std::size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapping = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    return nullptr;
  }
  if (slack == 0) {
    return mapping;
  }
  const std::size_t head = -std::bit_cast<std::size_t>(mapping) % kHugePage;
  std::byte* block = static_cast<std::byte*>(mapping) + head;
  if (head != 0) {
    munmap(mapping, head);
  }
  munmap(block + bytes, slack - head);
#ifdef MADV_HUGEPAGE
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
  return block;
}

/// A training step frees more than the first limit, and asks for it all again. So the limit grows by each block that
/// was dropped too soon, up to the most that was ever in use.
class CachingAllocator final : public std::pmr::memory_resource {
 public:
  CachingAllocator() { oldest_first_.reserve(kMostBlocks + 1); }  // so freeing never allocates

  std::mutex mutex;

 private:
  struct FreeBlock {
    void* data;
    std::size_t bytes;
  };

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    for (int attempt = 0; attempt < 2; ++attempt) {
      if (void* data = try_allocate(bytes, alignment)) {
        return data;
      }
      const std::scoped_lock lock(mutex);
      trim_to(0);
    }
    throw OutOfMemory(bytes);
  }

  void* try_allocate(std::size_t bytes, std::size_t alignment) {
    if (bytes < kSmallestCached) {
      return ::operator new(bytes, std::align_val_t{alignment}, std::nothrow);
    }
    bytes = size_class(bytes);
    if (bytes > kFirstLimit) {
      return map_block(bytes);
    }
    const std::scoped_lock lock(mutex);
    void* data = take_cached(bytes);
    if (data == nullptr) {
      data = map_block(bytes);
      if (std::size_t& dropped = dropped_[class_index(bytes)]; dropped != 0) {
        --dropped;
        limit_ = std::max(std::min(limit_ + bytes, most_used_bytes_), kFirstLimit);
      }
    }
    used_bytes_ += data != nullptr ? bytes : 0;
    most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
    return data;
  }

  void* take_cached(std::size_t bytes) {
    const auto found = std::ranges::find(oldest_first_.rbegin(), oldest_first_.rend(), bytes, &FreeBlock::bytes);
    if (found == oldest_first_.rend()) {
      return nullptr;
    }
    void* data = found->data;
    oldest_first_.erase(std::next(found).base());
    cached_bytes_ -= bytes;
    return data;
  }

  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    if (bytes < kSmallestCached) {
      ::operator delete(data, std::align_val_t{alignment});
      return;
    }
    bytes = size_class(bytes);
    if (bytes > kFirstLimit) {
      munmap(data, bytes);
      return;
    }
    const std::scoped_lock lock(mutex);
    oldest_first_.push_back({data, bytes});
    used_bytes_ -= bytes;
    cached_bytes_ += bytes;
    if (cached_bytes_ > kFirstLimit && limit_ > kFirstLimit) {
      madvise(data, bytes, MADV_FREE);  // the system may take these pages back whenever it runs short
    }
    trim_to(limit_);
  }

  void trim_to(std::size_t limit) {
    auto kept = oldest_first_.begin();
    for (; cached_bytes_ > limit || oldest_first_.end() - kept > Index{kMostBlocks}; ++kept) {
      munmap(kept->data, kept->bytes);
      cached_bytes_ -= kept->bytes;
      ++dropped_[class_index(kept->bytes)];
    }
    oldest_first_.erase(oldest_first_.begin(), kept);
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::vector<FreeBlock> oldest_first_;
  std::array<std::size_t, std::size_t{8} * 65> dropped_{};  // by size class
  std::size_t cached_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t most_used_bytes_ = 0;
  std::size_t limit_ = kFirstLimit;
};

}  // namespace

std::pmr::memory_resource* default_allocator() {
  // Never destroyed: an interpreter may free tensors after static destructors have run.
  static auto* const allocator = new CachingAllocator;
  // A child must not inherit the lock from a thread that it does not have.
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { allocator->mutex.lock(); }, [] { allocator->mutex.unlock(); }, [] { allocator->mutex.unlock(); });
  return allocator;
}

}  // namespace nybble
