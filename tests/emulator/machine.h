// What the machine offers to instructions.
#pragma once
#include <functional>

#include "cuda_shim.h"

constexpr int WARP = 32, NAN_BYTE = 0xFF;
constexpr uint RANK_STEP = 1 << 24;  // between the shared addresses of a cluster's blocks

// Waits for the whole warp. The last lane to arrive runs `operation` on every lane's `operands`.
void across_warp(void (*operation)(void* const* operands), void* operands);

// The bytes behind a 32-bit shared address, which must be inside the block's memory and a multiple of `size`.
uchar* shared_bytes(uint address, uint size);

// Does something that never waits, as if in another block of the cluster.
void in_block(uint rank, const std::function<void()>& action);

// Ends the launch with a fault.
[[noreturn]] void fail(const char* what);
void check_global_access(const void* pointer, uint size);

// A report of a deadlock names `what` and `number`. Only a thread of the same block can wake a sleeper.
void sleep_at(const char* what, int number);
void wake_thread(uint index);

// Ends this warp's turn, so that a warp that it has just woken may overtake it.
void give_way();

// ptx.cpp: the value of each float16 or bfloat16 code.
const float* values_of_codes(bool bfloat);

// hopper.cpp: called at the start of a launch, and by the last thread of a block.
void forget_async_work();
void end_async_work();
