// A user's elementwise code, as back ends take it.
#pragma once

#include <atomic>
#include <forward_list>
#include <mutex>

#include "core/destination.h"
#include "core/dispatch.h"

namespace nybble {

/// Finds a compiled function without a lock, since each tile of a product asks for it.
class LoadedCode {
 public:
  template <class Load>
  void* get(std::uint64_t key, const Load& load) {
    if (void* code = find(key)) {
      return code;
    }
    const std::shared_ptr<void> code = load();  // two threads may both do this, and get equal code
    const std::scoped_lock lock(mutex_);
    newest_ = &entries_.emplace_front(Entry{key, code, newest_});
    return code.get();
  }

 private:
  struct Entry {
    std::uint64_t key;
    std::shared_ptr<void> code;
    const Entry* older;
  };

  [[nodiscard]] void* find(std::uint64_t key) const {
    const Entry* entry = newest_;
    while (entry != nullptr && entry->key != key) {
      entry = entry->older;
    }
    return entry != nullptr ? entry->code.get() : nullptr;
  }

  std::mutex mutex_;
  std::forward_list<Entry> entries_;
  std::atomic<const Entry*> newest_ = nullptr;
};

/// Source that defines `formula::evaluate`.
struct Formula {
  int inputs;
  int results;
  std::string source;
  int cost;
  bool debug;
  bool lineinfo;
  mutable LoadedCode on_host;
};

/// Each plain input has `shape`, which has two dimensions or more, and any strides. Each quantized one is one matrix
/// with as many rows and columns, has its blocks along rows, and has had no Hadamard transform. Nothing is empty.
/// Two results go to the two halves of the destination's columns.
NYBBLE_BACKEND_FUNCTION(void, apply_formula, const Formula& formula, const Shape& shape,
                        std::span<const Operand> inputs, const Destination& destination);

}  // namespace nybble
