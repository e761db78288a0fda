#include "jit/shared_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>

namespace nybble::jit {
namespace {

std::mutex folders_mutex;
std::vector<std::string> chosen_folders;

void* open(const std::string& path, int flags = 0) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | flags); }

void* search(const std::vector<std::string>& names) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nybble never writes the environment
  if (const char* stand_in = std::getenv("NYBBLE_CUDA_LIBRARY"); stand_in != nullptr && *stand_in != '\0') {
    return open(stand_in);
  }
  void* handle = nullptr;
  const auto attempt = [&](const std::string& prefix, int flags) {
    for (const std::string& name : names) {
      handle = handle != nullptr ? handle : open(prefix + name, flags);
    }
  };
  attempt("", RTLD_NOLOAD);
  for (const std::string& folder : library_folders()) {
    attempt(folder + "/", 0);
  }
  attempt("", 0);
  return handle;
}

}  // namespace

void set_library_folders(std::vector<std::string> folders) {
  const std::scoped_lock lock(folders_mutex);
  chosen_folders = std::move(folders);
}

std::vector<std::string> library_folders() {
  const std::scoped_lock lock(folders_mutex);
  return chosen_folders;
}

SharedLibrary::SharedLibrary(const std::vector<std::string>& names, std::string advice)
    : handle_(search(names)), advice_(std::move(advice)) {
  if (handle_ == nullptr) {
    throw DeviceError("cannot open ", names.front(), ": ", advice_);
  }
}

std::vector<std::string> SharedLibrary::versions_of(const std::string& stem) {
  if (open("libcudart.so.12", RTLD_NOLOAD) != nullptr && open("libcudart.so.13", RTLD_NOLOAD) == nullptr) {
    return {stem + ".so.12", stem + ".so.13"};
  }
  return {stem + ".so.13", stem + ".so.12"};
}

void* SharedLibrary::find(const char* name) {
  void* address = dlsym(handle_, name);
  if (address == nullptr) {
    throw DeviceError("a CUDA library is too old to have ", name, ": ", advice_);
  }
  if (Dl_info info; path_.empty() && dladdr(address, &info) != 0) {
    path_ = info.dli_fname;
  }
  return address;
}

}  // namespace nybble::jit
