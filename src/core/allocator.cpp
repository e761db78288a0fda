#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <deque>
#include <mutex>
#include <new>

#include "core/arithmetic.h"
#include "nybble/context.h"

namespace nybble {
namespace {

constexpr std::size_t kSmallestCached = std::size_t{128} << 10;  // malloc itself reuses anything smaller
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kCacheLimit = std::size_t{256} << 20;

// Eight sizes to each doubling, so that a block serves requests near its own when token counts vary.
std::size_t size_class(std::size_t bytes) {
  return round_up(static_cast<Index>(bytes), static_cast<Index>(std::bit_floor(bytes) / 8));
}

void* map_block(std::size_t bytes) {
  const std::size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapping = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::bad_alloc();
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

class CachingAllocator final : public std::pmr::memory_resource {
 public:
  std::mutex mutex;

 private:
  struct FreeBlock {
    void* data;
    std::size_t bytes;
  };

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (bytes < kSmallestCached) {
      return ::operator new(bytes, std::align_val_t{alignment});
    }
    bytes = size_class(bytes);
    {
      const std::scoped_lock lock(mutex);
      const auto found = std::ranges::find(newest_first_, bytes, &FreeBlock::bytes);
      if (found != newest_first_.end()) {
        void* data = found->data;
        newest_first_.erase(found);
        cached_bytes_ -= bytes;
        return data;
      }
    }
    return map_block(bytes);
  }

  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    if (bytes < kSmallestCached) {
      ::operator delete(data, std::align_val_t{alignment});
      return;
    }
    bytes = size_class(bytes);
    if (bytes > kCacheLimit) {
      munmap(data, bytes);
      return;
    }
    const std::scoped_lock lock(mutex);
    newest_first_.push_front({data, bytes});
    for (cached_bytes_ += bytes; cached_bytes_ > kCacheLimit; newest_first_.pop_back()) {
      munmap(newest_first_.back().data, newest_first_.back().bytes);
      cached_bytes_ -= newest_first_.back().bytes;
    }
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::deque<FreeBlock> newest_first_;
  std::size_t cached_bytes_ = 0;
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
