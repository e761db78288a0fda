// The driver's functions for users' kernels.
#include <cstring>
#include <iostream>

#include "emulator.h"
#include "recipe.h"
#include "user_kernels/build.h"

namespace {

using namespace nybble;

constexpr int kInvalidValue = 1;
constexpr int kInvalidContext = 201;
constexpr int kLaunchFailed = 719;
constexpr int kMultiprocessors = 4;

struct Library {
  std::vector<std::string> symbols;
  jit::HostKernels compiled;
};

struct Kernel {
  harness::Entry* entry;
  unsigned shared_limit = 48 << 10;
};

struct Config {
  harness::Extent grid;
  harness::Extent block;
  unsigned shared_bytes;
  void* stream;
  const int* attributes;
  unsigned attribute_count;
};

Library* follow_recipe(const char* next) {
  jit::Options options;
  jit::Names names;
  std::vector<std::string> symbols;
  for (; *next != '\0'; next += std::strlen(next) + 1) {
    const std::string text = next + 1;
    const std::string left = text.substr(0, text.find('='));
    const std::string right = text.substr(text.find('=') + 1);
    switch (static_cast<Step>(*next)) {
      case Step::kSource:
        options.link.push_back({text});
        break;
      case Step::kFolder:
        options.include_dirs.emplace_back(text);
        break;
      case Step::kDefine:
        options.defines[left] = right;
        break;
      case Step::kKernel:
        symbols.push_back(left);
        names.push_back(right);
        break;
    }
  }
  const jit::Source source = options.link.at(0);
  options.link.erase(options.link.begin());
  return new Library{symbols, {source, options, names}};
}

template <class Work>
int in_context(int failure, Work work) {
  if (current_capability() == 0) {
    return kInvalidContext;
  }
  try {
    work();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return failure;
  }
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
EXPORT int cuLibraryLoadData(Library** library, const char* image, void*, void*, unsigned, void*, void*, unsigned) {
  if (!std::string_view(image).starts_with("\177ELF")) {
    return kInvalidValue;
  }
  while (std::strncmp(image, kRecipeMark.data(), kRecipeMark.size()) != 0) {
    ++image;
  }
  return in_context(kInvalidValue, [&] { *library = follow_recipe(image + kRecipeMark.size()); });
}

EXPORT int cuLibraryGetKernel(Kernel** kernel, Library* library, const char* name) {
  const auto found = std::ranges::find(library->symbols, name);
  if (found == library->symbols.end()) {
    return kInvalidValue;
  }
  *kernel = new Kernel{library->compiled.kernels[found - library->symbols.begin()].entry};
  return 0;
}

EXPORT int cuKernelGetFunction(Kernel** function, Kernel* kernel) {
  return in_context(kInvalidValue, [&] { *function = kernel; });
}

EXPORT int cuKernelSetAttribute(int /*attribute*/, int bytes, Kernel* kernel, int /*device*/) {
  if (bytes > 99 << 10) {  // the limit of sm_89
    return kInvalidValue;
  }
  kernel->shared_limit = bytes;
  return 0;
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = kMultiprocessors;
  return attribute == 16 ? 0 : kInvalidValue;
}

EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel* /*function*/, int threads,
                                                       std::size_t /*shared_bytes*/) {
  return in_context(kInvalidValue, [&] { *blocks = std::min(2048 / threads, 32); });
}

EXPORT int cuLaunchKernelEx(const Config* config, Kernel* kernel, void** arguments, void** /*extra*/) {
  if (config->grid.count() == 0 || config->shared_bytes > kernel->shared_limit) {
    return kInvalidValue;
  }
  ++counter("launches");
  note_stream(config->stream);
  const bool cooperative = config->attribute_count == 1 && config->attributes[0] == 2 && config->attributes[2] != 0;
  return in_context(kLaunchFailed, [&] {
    jit::run_on_host({kernel->entry, arguments, config->grid, config->block, config->shared_bytes, cooperative});
  });
}
// NOLINTEND(readability-identifier-naming)
