// nybble's own kernels, on the harness that also runs users' kernels on the CPU.
#include <iostream>

#include "emulator.h"
#include "jit/host_grid.h"

bool run_grid(EmulatedKernel* kernel, const void* arguments, unsigned blocks, int threads, int warp,
              unsigned shared_bytes) {
  static bool backwards = false;  // so that a kernel of one block sees both orders too
  backwards = !backwards;
  try {
    nybble::jit::run_on_host(
        {kernel, &arguments, {blocks}, {static_cast<unsigned>(threads)}, shared_bytes, false, warp, backwards});
  } catch (const nybble::Error& error) {
    std::cerr << error.what() << "\n";
    return false;
  }
  return true;
}
