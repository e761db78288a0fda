// nvJitLink. The real one does the work, and the recipes of the inputs are joined.
#include <algorithm>
#include <filesystem>

#include "emulator.h"
#include "recipe.h"

// NOLINTBEGIN(readability-identifier-naming): these are nvJitLink's names.
#define REAL(name) (reinterpret_cast<decltype(&(name))>(dlsym(real_library(), #name)))
#define FORWARD(name, Result) \
  EXPORT int name(void* link, Result* result) { return REAL(name)(link, result); }  // NOLINT(*-macro-parentheses)

namespace {

thread_local std::string steps;

/// Beside NVRTC, or where CUDA 12's Python packages have it.
void* real_library() {
  const std::filesystem::path nvrtc = setting("EMULATED_NVRTC");
  const std::string name = "libnvJitLink.so" + nvrtc.extension().string();
  void* library = dlopen((nvrtc.parent_path() / name).c_str(), RTLD_NOW);
  return library != nullptr ? library : dlopen((nvrtc.parent_path() / "../../nvjitlink/lib" / name).c_str(), RTLD_NOW);
}

}  // namespace

FORWARD(nvJitLinkGetLinkedPtxSize, std::size_t)
FORWARD(nvJitLinkGetLinkedPtx, char)
FORWARD(nvJitLinkGetErrorLogSize, std::size_t)
FORWARD(nvJitLinkGetErrorLog, char)
FORWARD(nvJitLinkGetInfoLogSize, std::size_t)
FORWARD(nvJitLinkGetInfoLog, char)

EXPORT int nvJitLinkDestroy(void** link) { return REAL(nvJitLinkDestroy)(link); }
EXPORT int nvJitLinkComplete(void* link) { return REAL(nvJitLinkComplete)(link); }

EXPORT int nvJitLinkCreate(void** link, unsigned count, const char** options) {
  steps.clear();
  return REAL(nvJitLinkCreate)(link, count, options);
}

EXPORT int nvJitLinkAddData(void* link, int kind, const char* data, std::size_t size, const char* name) {
  if (const std::size_t mark = std::string_view(data, size).find(kRecipeMark); mark != std::string_view::npos) {
    steps.append(data + mark + kRecipeMark.size(), data + size - 1);
    size = mark;
  }
  return REAL(nvJitLinkAddData)(link, kind, data, size, name);
}

EXPORT int nvJitLinkGetLinkedCubinSize(void* link, std::size_t* size) {
  const int status = REAL(nvJitLinkGetLinkedCubinSize)(link, size);
  *size += with_recipe("", steps).size();
  return status;
}

EXPORT int nvJitLinkGetLinkedCubin(void* link, char* cubin) {
  std::size_t size = 0;
  REAL(nvJitLinkGetLinkedCubinSize)(link, &size);
  std::ranges::copy(with_recipe("", steps), cubin + size);
  return REAL(nvJitLinkGetLinkedCubin)(link, cubin);
}
// NOLINTEND(readability-identifier-naming)
