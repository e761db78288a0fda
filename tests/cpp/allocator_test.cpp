#include <sys/mman.h>

#include "support.h"

namespace nybble::test {
namespace {

/// Takes 600 MiB in blocks, touches none, and frees them. Returns how many stay mapped.
Index blocks_kept_of_ten() {
  constexpr std::size_t kBytes = std::size_t{60} << 20;
  std::array<void*, 10> blocks{};
  std::ranges::generate(blocks, [] { return default_allocator()->allocate(kBytes, 64); });
  for (void* block : blocks) {
    default_allocator()->deallocate(block, kBytes, 64);
  }
  return std::ranges::count_if(blocks, [](void* block) { return msync(block, kBytes, MS_ASYNC) == 0; });
}

TEST(Allocator, KeepsMoreThan256MiBOnlyForWorkThatRepeats) {
#ifdef NYBBLE_SANITIZED
  GTEST_SKIP() << "a sanitized build keeps nothing";
#endif
  EXPECT_EQ(blocks_kept_of_ten(), 4);
  blocks_kept_of_ten();
  EXPECT_EQ(blocks_kept_of_ten(), 10);
}

}  // namespace
}  // namespace nybble::test
