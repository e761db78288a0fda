#include "cpu/parallel.h"

#include <pthread.h>

#include <atomic>

#include "nybble/cpu.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

// GNU's OpenMP runtime, which is PyTorch's. From pragmas Clang would call LLVM's, and the two pools would fight.
extern "C" {
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);  // NOLINT(*-identifier-naming)
int omp_get_max_threads();
int omp_get_thread_num();
}

namespace nybble::cpu {
namespace {

// The control word, without the sticky exception flags, and its value at start-up.
#ifdef __x86_64__
constexpr std::uint64_t kDefaultMode = 0x1F80;
std::uint64_t float_mode() { return _mm_getcsr() & ~0x3FU; }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kDefaultMode = 0;
std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr std::uint64_t kDefaultMode = FE_TONEAREST;
std::uint64_t float_mode() { return std::fegetround(); }
void set_float_mode(std::uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

std::atomic<bool> is_forked_child{false};
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

}  // namespace

DefaultFloatMode::DefaultFloatMode() : saved_(float_mode()) {
  if (saved_ != kDefaultMode) {
    set_float_mode(kDefaultMode);
  }
}

DefaultFloatMode::~DefaultFloatMode() {
  if (saved_ != kDefaultMode) {
    set_float_mode(saved_);
  }
}

void run_on_pool(int threads, void (*work)(void*), void* data) {
  GOMP_parallel(work, data, static_cast<unsigned>(threads), 0);
}

int thread_number() { return omp_get_thread_num(); }

int default_threads() { return is_forked_child ? 1 : omp_get_max_threads(); }

int threads_for(const Context& ctx, double cycles) {
  constexpr double kCyclesWorthAThread = 16000;
  if (cycles < 2 * kCyclesWorthAThread || is_forked_child) {
    return 1;
  }
  const int most = ctx.threads > 0 ? ctx.threads : default_threads();
  return static_cast<int>(std::min<double>(most, cycles / kCyclesWorthAThread));
}

}  // namespace nybble::cpu
