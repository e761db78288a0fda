// The driver's functions for memory that processes share.
#pragma once

#include <map>
#include <string>

template <class Lambda>
void* address(Lambda function) {
  return reinterpret_cast<void*>(+function);
}

/// Garbage that `cuIpcGetMemHandle` can export.
void* allocate_shareable(std::size_t bytes);

const std::map<std::string, void*>& sharing_functions();
