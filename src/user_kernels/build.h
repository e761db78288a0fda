// A user's source, compiled for one target with some of its kernels.
#pragma once

#include "jit/host_compiler.h"
#include "jit/host_grid.h"
#include "nybble/jit.h"

namespace nybble::jit {

class Build {
 public:
  Build() = default;
  Build(const Build&) = delete;
  Build& operator=(const Build&) = delete;
  virtual ~Build() = default;

  /// `kernel` is a position among the names that it was built with. The launch has passed the checks of every device.
  virtual void launch(std::size_t kernel, const Context& ctx, const Launch& launch, void** arguments) = 0;
  virtual std::int64_t max_resident_blocks(std::size_t kernel, Device device, int threads,
                                           std::int64_t shared_bytes) = 0;

  Code code;
  std::vector<std::vector<Parameter>> signatures;
};

using Names = std::vector<std::string>;

enum class Content : std::uint8_t { kSource, kPtx, kLtoIr, kBinary };
Content content_of(const Source& source);

/// What both targets share. The options' folders are absolute and complete.
Program program_of(const Source& source, const Options& options);

std::unique_ptr<Build> build_for_host(const Source& source, const Options& options, const Names& kernels);
std::unique_ptr<Build> build_for_gpu(const Source& source, const Options& options, const Names& kernels,
                                     const std::string& architecture);
std::string build_lto_ir(const Source& source, const Options& options, const Names& kernels,
                         const std::string& architecture);

/// The kernels of a source, compiled against the harness. The GPU emulator runs them too.
struct NYBBLE_API HostKernels {
  HostKernels(const Source& source, const Options& options, const Names& names);

  HostLibrary library;
  const harness::Kernel* kernels;
};

}  // namespace nybble::jit
