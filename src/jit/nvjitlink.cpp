#include "jit/nvjitlink.h"

#include <algorithm>
#include <cstdint>
#include <memory>

#include "jit/shared_library.h"
#include "jit/system.h"

namespace nybble::jit {
namespace {

constexpr int kAnyInput = 10;  // NVJITLINK_INPUT_ANY

struct Linker {
  /// Something that a link gives: how to ask for its size, and for its bytes.
  struct Output {
    int (*size)(void* link, std::size_t* size);
    int (*bytes)(void* link, char* bytes);

    [[nodiscard]] std::string read(void* link) const {
      std::size_t count = 0;
      std::string result(size(link, &count) == 0 ? count : 0, '\0');
      return !result.empty() && bytes(link, result.data()) == 0 ? result : "";
    }
    [[nodiscard]] std::string text(void* link) const {
      const std::string result = read(link);
      return result.substr(0, result.find('\0'));
    }
  };

  int (*create)(void** link, std::uint32_t option_count, const char** options);
  int (*destroy)(void** link);
  int (*add)(void* link, int kind, const void* data, std::size_t size, const char* name);
  int (*complete)(void* link);
  Output cubin, ptx, errors, notes;
  std::string path;

  Linker() {
    SharedLibrary library(
        SharedLibrary::versions_of("libnvJitLink"),
        "install a CUDA build of PyTorch, the package nvidia-nvjitlink, or the CUDA toolkit 12.6 or later");
    library.bind(create, "nvJitLinkCreate");
    library.bind(destroy, "nvJitLinkDestroy");
    library.bind(add, "nvJitLinkAddData");
    library.bind(complete, "nvJitLinkComplete");
    for (const auto& [output, name] :
         {std::pair(&cubin, "LinkedCubin"), {&ptx, "LinkedPtx"}, {&errors, "ErrorLog"}, {&notes, "InfoLog"}}) {
      const std::string getter = std::string("nvJitLinkGet") + name;
      library.bind(output->bytes, getter.c_str());
      library.bind(output->size, (getter + "Size").c_str());
    }
    path = library.path();
  }
};

const Linker& linker() {
  static const Linker library;
  return library;
}

std::vector<std::string> run_linker(const std::vector<NamedText>& inputs, const std::vector<std::string>& options) {
  const Linker& api = linker();
  void* link = nullptr;
  const auto check = [&](int status, std::string_view what) {
    if (status != 0) {
      throw CompileError("cannot link ", what, " (nvJitLink error ", status, "):\n",
                         link != nullptr ? api.errors.text(link) : "");
    }
  };
  const int status = api.create(&link, options.size(), c_strings(options).data());
  const std::unique_ptr<void*, decltype(api.destroy)> cleanup(link != nullptr ? &link : nullptr, api.destroy);
  check(status, options.at(0));
  for (const NamedText& input : inputs) {
    check(api.add(link, kAnyInput, input.text.data(), input.text.size(), input.name.c_str()), input.name);
  }
  check(api.complete(link), "the module");
  const bool wants_ptx = std::ranges::count(options, "-ptx") != 0;
  return {wants_ptx ? "" : api.cubin.read(link), wants_ptx ? api.ptx.text(link) : "", api.notes.text(link)};
}

}  // namespace

Linked link_for_gpu(const std::vector<NamedText>& inputs, const std::vector<std::string>& options) {
  std::string key = "nybble " NYBBLE_VERSION "\nnvJitLink " + stamp_of(linker().path) + "\n";
  for (const std::string& option : options) {
    key.append(option).append("\n");
  }
  for (const NamedText& input : inputs) {
    key.append(std::to_string(input.text.size())).append(":").append(input.text);
  }
  std::vector<std::string> fields = cached([&] { return key; }, [&] { return run_linker(inputs, options); });
  return {std::move(fields.at(0)), std::move(fields.at(1)), std::move(fields.at(2))};
}

}  // namespace nybble::jit
