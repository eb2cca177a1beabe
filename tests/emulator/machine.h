// What the machine offers to instructions.
#pragma once
#include "cuda_shim.h"

constexpr int WARP = 32;

// Waits for the whole warp. The last lane to arrive runs `operation` on every lane's `operands`.
void across_warp(void (*operation)(void* const* operands), void* operands);

// The bytes behind a 32-bit shared address, which must be inside the block's memory and a multiple of `size`.
uchar* shared_bytes(uint address, uint size);
