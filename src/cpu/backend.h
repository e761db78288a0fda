// The entries of the CPU's Backend, which documents them.
#pragma once

#include <type_traits>

#include "core/backend.h"

namespace nybble::cpu {

std::remove_pointer_t<decltype(Backend::copy)> copy;
std::remove_pointer_t<decltype(Backend::encode)> encode;
std::remove_pointer_t<decltype(Backend::decode)> decode;
std::remove_pointer_t<decltype(Backend::amax)> amax;
std::remove_pointer_t<decltype(Backend::quantize)> quantize;
std::remove_pointer_t<decltype(Backend::dequantize)> dequantize;
std::remove_pointer_t<decltype(Backend::transpose_codes)> transpose_codes;
std::remove_pointer_t<decltype(Backend::global_multiplier)> global_multiplier;
std::remove_pointer_t<decltype(Backend::update_delayed_scale)> update_delayed_scale;
std::remove_pointer_t<decltype(Backend::gemm)> gemm;
std::remove_pointer_t<decltype(Backend::sum_rows)> sum_rows;

inline constexpr Backend kBackend = {
    copy, encode,  decode, amax, quantize, dequantize, transpose_codes, global_multiplier, update_delayed_scale,
    gemm, sum_rows};

}  // namespace nybble::cpu
