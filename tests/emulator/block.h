// What a kernel that was compiled for the host knows of its launch.
#pragma once

struct EmulatedBlock {
  int thread;
  long long index;
  unsigned char* shared;
  void (*sync_block)();
  void (*sync_warp)();
  unsigned posted[2][1024][8];  ///< by turns, so that one wait is enough for an exchange
  unsigned char turn[1024];
};

using EmulatedKernel = void(EmulatedBlock* block, const void* arguments);
