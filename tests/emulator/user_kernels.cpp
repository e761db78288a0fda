// The driver's functions for users' kernels.
#include <elf.h>

#include <bit>
#include <cstring>
#include <iostream>

#include "emulator.h"
#include "recipe.h"
#include "user_kernels/build.h"

namespace {

using namespace nybble;

constexpr int kInvalidValue = 1;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kLaunchFailed = 719;

struct Library {
  std::vector<std::string> symbols;
  jit::HostKernels compiled;
};

struct Kernel {
  harness::Kernel compiled;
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

int load(Library** library, const char* image, void*, void*, unsigned, void*, void*, unsigned) {
  if (!std::string_view(image).starts_with(ELFMAG) || reinterpret_cast<const Elf64_Ehdr*>(image)->e_type != ET_EXEC) {
    return kInvalidImage;
  }
  while (std::strncmp(image, kRecipeMark.data(), kRecipeMark.size()) != 0) {
    ++image;
  }
  return in_context(kInvalidValue, [&] { *library = follow_recipe(image + kRecipeMark.size()); });
}

int get_kernel(Kernel** kernel, Library* library, const char* name) {
  const auto found = std::ranges::find(library->symbols, name);
  if (found == library->symbols.end()) {
    return kInvalidValue;
  }
  *kernel = new Kernel{library->compiled.kernels[found - library->symbols.begin()]};
  return 0;
}

int set_attribute(int /*attribute*/, int bytes, Kernel* kernel, int /*device*/) {
  if (bytes > 99 << 10) {  // the limit of sm_89
    return kInvalidValue;
  }
  kernel->shared_limit = bytes;
  return 0;
}

int launch(const Config* config, Kernel* kernel, void** arguments, void** /*extra*/) {
  if (config->grid.count() == 0 || config->shared_bytes > kernel->shared_limit) {
    return kInvalidValue;
  }
  ++counter("launches");
  note_stream(config->stream);
  std::vector<DeviceArgument> copies;
  std::vector<const void*> values;
  for (const unsigned long long* parameter = kernel->compiled.parameters; *parameter != 0; ++parameter) {
    values.push_back(copies.emplace_back(*arguments++, std::bit_cast<jit::Parameter>(*parameter).bytes).data());
  }
  const bool cooperative = config->attribute_count == 1 && config->attributes[0] == 2 && config->attributes[2] != 0;
  return in_context(kLaunchFailed, [&] {
    jit::run_on_host(
        {kernel->compiled.entry, values.data(), config->grid, config->block, config->shared_bytes, cooperative});
  });
}

}  // namespace

const Functions& library_functions() {
  static const Functions table = {
      {"cuLibraryLoadData", address(load)},
      {"cuLibraryGetKernel", address(get_kernel)},
      {"cuKernelGetFunction", address([](Kernel** function, Kernel* kernel) {
         return in_context(kInvalidValue, [&] { *function = kernel; });
       })},
      {"cuKernelSetAttribute", address(set_attribute)},
      {"cuOccupancyMaxActiveBlocksPerMultiprocessor", address([](int* blocks, Kernel*, int threads, std::size_t) {
         return in_context(kInvalidValue, [&] { *blocks = std::min(2048 / threads, 32); });
       })},
      {"cuLaunchKernelEx", address(launch)},
  };
  return table;
}
