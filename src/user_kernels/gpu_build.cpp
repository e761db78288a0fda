#include <bit>
#include <charconv>

#include "cuda/loaded_kernel.h"
#include "jit/nvjitlink.h"
#include "jit/nvrtc.h"
#include "jit/shared_library.h"
#include "jit/system.h"
#include "user_kernels/build.h"
#include "user_kernels/source_text.h"

namespace nybble::jit {
namespace {

namespace fs = std::filesystem;

/// The headers of the first toolkit that has them: beside NVRTC, in NVIDIA's Python packages, or installed.
std::vector<std::string> toolkit_dirs() {
  std::vector<std::string> libraries = library_folders();
  libraries.insert(libraries.begin(), fs::path(nvrtc_version().path).parent_path());
  std::vector<fs::path> roots;
  for (const fs::path folder : libraries) {
    roots.insert(roots.end(), {folder.parent_path(), folder.parent_path().parent_path() / "cuda_runtime"});
  }
  roots.insert(roots.end(), {setting("CUDA_HOME"), setting("CUDA_PATH"), "/usr/local/cuda"});
  std::error_code error;
  std::vector<std::string> found;
  for (const fs::path& root : roots) {
    if (found.empty() && root.is_absolute() && fs::exists(root / "include/cooperative_groups.h", error)) {
      for (const fs::path& folder : {root / "include", root / "include/cccl", root / "../cuda_cccl/include"}) {
        if (fs::is_directory(folder, error)) {
          found.push_back(folder);
        }
      }
    }
  }
  return found;
}

/// The symbols come in pairs: a kernel's own, and one that spells out its signature.
GpuCode compile_piece(const Source& source, const Options& options, const Names& kernels,
                      const std::string& architecture, Linkage linkage) {
  GpuTarget target{architecture, {}, toolkit_dirs(), linkage, true};
  for (const std::string& name : kernels) {
    target.names.push_back("&" + name);
    target.names.push_back("&nybble::jit::spelled<decltype(nybble::jit::signature_of(&" + name + "))>");
  }
  return compile_for_gpu(program_of(source, options), target);
}

/// In a mangled name, an `unsigned long long` template argument is "Ly", its digits and "E".
std::vector<Parameter> signature_in(std::string_view symbol) {
  std::vector<Parameter> signature;
  for (std::size_t at = 0; (at = symbol.find("Ly", at)) != symbol.npos; at += 2) {
    std::uint64_t bits = 0;
    std::from_chars(symbol.data() + at + 2, symbol.data() + symbol.size(), bits);
    signature.push_back(std::bit_cast<Parameter>(bits));
  }
  return signature;
}

/// With LTO-IR alone to link, the sources become LTO-IR too, so that calls between them inline.
Linkage linkage_of(const Options& options) {
  bool has_lto = false;
  bool has_other = false;
  for (const Source& other : options.link) {
    const Content content = content_of(other);
    has_lto = has_lto || content == Content::kLtoIr;
    has_other = has_other || content == Content::kPtx || content == Content::kBinary;
  }
  if (has_lto && !has_other) {
    return Linkage::kLto;
  }
  return options.link.empty() && !options.relocatable ? Linkage::kWhole : Linkage::kRelocatable;
}

std::vector<std::string> link_flags(const Options& options, const std::string& architecture) {
  std::vector<std::string> flags = {"-arch=sm_" + architecture.substr(architecture.find('_') + 1)};
  if (options.debug || options.lineinfo) {
    flags.emplace_back(options.debug ? "-g" : "-lineinfo");
  }
  return flags;
}

class GpuBuild final : public Build {
 public:
  GpuBuild(const Source& source, const Options& options, const Names& names, const std::string& architecture) {
    GpuCode main = compile_piece(source, options, names, architecture, linkage_of(options));
    code = {std::move(main.log), std::move(main.ptx), std::move(main.image)};
    std::vector<std::string> ptx = {code.ptx};
    if (!options.link.empty()) {
      link(options, architecture, ptx);
    } else if (architecture.starts_with("compute_")) {
      code.cubin.clear();
    } else if (options.relocatable) {
      pending_link_ = link_flags(options, architecture);
    }
    for (std::size_t i = 0; i < main.symbols.size(); i += 2) {
      kernels_.push_back({main.symbols[i], syncs_grid(ptx, main.symbols[i])});
      signatures.push_back(signature_in(main.symbols[i + 1]));
    }
  }

  void launch(std::size_t kernel, const Context& ctx, const Launch& launch, void** arguments) override {
    if (kernels_[kernel].syncs_grid && !launch.cooperative) {
      throw ValueError("cooperative is false, but the kernel syncs the grid: expected cooperative=True");
    }
    const cuda::Queue queue(ctx);
    loaded(kernel, queue).launch(queue, launch, arguments);
  }

  std::int64_t max_resident_blocks(std::size_t kernel, Device device, int threads, std::int64_t shared_bytes) override {
    const Context ctx{device};
    const cuda::Queue queue(ctx);
    return loaded(kernel, queue).max_resident_blocks(queue, threads, shared_bytes);
  }

 private:
  struct Entry {
    std::string symbol;
    bool syncs_grid;
  };

  /// Replaces the cubin with the linked one, and adds all the PTX that can be seen to `ptx`.
  void link(const Options& options, const std::string& architecture, std::vector<std::string>& ptx) {
    std::vector<std::string> flags = link_flags(options, architecture);
    std::vector<NamedText> inputs = {{"the source", code.cubin}};
    for (const Source& other : options.link) {
      NamedText input{"link[" + std::to_string(inputs.size() - 1) + "]", other.content};
      const Content content = content_of(other);
      if (content == Content::kSource) {
        GpuCode piece = compile_piece(other, options, {}, architecture, linkage_of(options));
        input.text = std::move(piece.image);
        code.log += piece.log;
        ptx.push_back(std::move(piece.ptx));
      } else if (content == Content::kPtx) {
        ptx.push_back(other.content);
        input.text += '\0';
      } else if (content == Content::kLtoIr && std::ranges::count(flags, "-lto") == 0) {
        flags.insert(flags.end(), {"-lto", "-fma=0"});
      }
      inputs.push_back(std::move(input));
    }
    Linked linked = link_for_gpu(inputs, flags);
    code.cubin = std::move(linked.cubin);
    code.log += linked.log;
    if (linkage_of(options) == Linkage::kLto) {
      flags.emplace_back("-ptx");
      ptx = {code.ptx = link_for_gpu(inputs, flags).ptx};
    }
  }

  [[nodiscard]] std::string loadable() const {
    if (!pending_link_.empty()) {
      return link_for_gpu({{"the source", code.cubin}}, pending_link_).cubin;
    }
    return code.cubin.empty() ? code.ptx : code.cubin;
  }

  cuda::LoadedKernel& loaded(std::size_t kernel, const cuda::Queue& queue) {
    const std::scoped_lock lock(mutex_);
    if (library_ == nullptr) {
      library_ = cuda::load_library(queue, loadable());
    }
    return loaded_.try_emplace({kernel, queue.context().device.index}, queue, library_, kernels_[kernel].symbol)
        .first->second;
  }

  std::vector<Entry> kernels_;
  std::vector<std::string> pending_link_;  // the flags, if the cubin is relocatable: it runs only once it is linked
  std::mutex mutex_;
  void* library_ = nullptr;
  std::map<std::pair<std::size_t, int>, cuda::LoadedKernel> loaded_;
};

}  // namespace

std::unique_ptr<Build> build_for_gpu(const Source& source, const Options& options, const Names& kernels,
                                     const std::string& architecture) {
  return std::make_unique<GpuBuild>(source, options, kernels, architecture);
}

std::string build_lto_ir(const Source& source, const Options& options, const Names& kernels,
                         const std::string& architecture) {
  return compile_piece(source, options, kernels, architecture, Linkage::kLto).image;
}

}  // namespace nybble::jit
