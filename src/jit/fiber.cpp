#include "jit/fiber.h"

#include <sys/mman.h>

#include <atomic>
#include <mutex>

#include "nybble/error.h"

#ifdef __x86_64__
// Saves the callee-saved registers and the stack pointer, and resumes another stack. swapcontext would also make a
// system call, which is ten times slower.
extern "C" void nybble_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden nybble_switch_stack
  .globl nybble_switch_stack
nybble_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace nybble::jit {
namespace {

constexpr std::size_t kGuardBytes = 64 << 10;   // the largest page
constexpr std::size_t kStackBytes = 576 << 10;  // a GPU's thread may have 512 KiB
constexpr std::size_t kKeptFibers = 4096;

std::mutex spare_mutex;
std::vector<std::unique_ptr<Fiber>> spare;

}  // namespace

Fiber::Fiber() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw DeviceError("there is no memory for the stack of a kernel's thread: launch fewer threads");
  }
  mprotect(memory, kGuardBytes, PROT_NONE);
  memory_ = static_cast<std::byte*>(memory);
  static std::atomic<std::size_t> made;
  top_ = memory_ + kGuardBytes + kStackBytes - made++ % 64 * 320;  // or all tops would compete for one cache set
}

Fiber::~Fiber() { munmap(memory_, kGuardBytes + kStackBytes); }

#ifdef __x86_64__
void switch_registers(Registers& from, const Registers& to) { nybble_switch_stack(&from, to); }

void Fiber::restart(void (*entry)()) {
  auto* const words = reinterpret_cast<void**>(top_);
  words[-1] = nullptr;                         // where a debugger's backtrace ends
  words[-2] = reinterpret_cast<void*>(entry);  // where `ret` goes, above six registers
  registers = static_cast<void*>(words - 8);
}
#else
void switch_registers(Registers& from, const Registers& to) { swapcontext(&from, &to); }

void Fiber::restart(void (*entry)()) {
  getcontext(&registers);
  registers.uc_stack.ss_sp = memory_ + kGuardBytes;
  registers.uc_stack.ss_size = top_ - memory_ - kGuardBytes;
  registers.uc_link = nullptr;
  makecontext(&registers, entry, 0);
}
#endif

std::unique_ptr<Fiber> Fiber::borrow() {
  const std::scoped_lock lock(spare_mutex);
  if (spare.empty()) {
    return std::make_unique<Fiber>();
  }
  std::unique_ptr<Fiber> fiber = std::move(spare.back());
  spare.pop_back();
  return fiber;
}

void Fiber::give_back(std::vector<std::unique_ptr<Fiber>> fibers) {
  const std::scoped_lock lock(spare_mutex);
  for (; !fibers.empty() && spare.size() < kKeptFibers; fibers.pop_back()) {
    spare.push_back(std::move(fibers.back()));
  }
}

}  // namespace nybble::jit
