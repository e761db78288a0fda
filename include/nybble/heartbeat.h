// How a program stops long work on the CPU, as Python does at Ctrl-C.
#pragma once

#include "nybble/error.h"

namespace nybble::cpu {

using Heartbeat = void (*)();

/// Long products and GPTQ call `heartbeat` about five times a second, on any of their threads. If it throws, the
/// operation stops and throws that, and its outputs are partly written. It holds for the whole process; null ends it.
NYBBLE_API void set_heartbeat(Heartbeat heartbeat);

}  // namespace nybble::cpu
