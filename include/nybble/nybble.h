#pragma once

// IWYU pragma: begin_exports
#include "nybble/codec.h"
#include "nybble/cpu.h"
#include "nybble/cuda.h"
#include "nybble/delayed_scaling.h"
#include "nybble/gemm.h"
#include "nybble/linear.h"
#include "nybble/matmul.h"
#include "nybble/names.h"
#include "nybble/quantize.h"
#include "nybble/recipe.h"
#include "nybble/transfer.h"
#include "nybble/tuning.h"
// IWYU pragma: end_exports
