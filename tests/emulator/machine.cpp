// Runs a launch on one host thread, with a fiber for each CUDA thread.
//
// A thread runs until it meets other threads: at a barrier, a warp-wide instruction or an atomic. A seeded scheduler
// then picks a warp and lets it run far ahead of the others, so a missing barrier shows as a wrong result.
// Memory is sequentially consistent: a missing fence does not show.
#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr size_t STACK_BYTES = 1 << 18, MOST_THREADS = 1 << 13;
constexpr uint SHARED_BASE = 1024;  // as on sm_90, which reserves the first kilobyte
constexpr int NAN_BYTE = 0xFF, BARRIERS = 16;

struct Range { uintptr_t first, end; };
struct Copy { uchar* target; uchar bytes[16]; uint size; };
struct Block;

struct Warp {
  uint runnable = 0, arrived = 0;
  void (*operation)(void* const*);
  void* operands[WARP];
};

struct Thread {
  void* resume[5];
  bool has_stack = false;
  Block* block;
  uint index;
  std::deque<std::vector<Copy>> copy_groups;  // the last one is still open
  uint64_t polled_at;
  bool vote;

  Warp& warp();
  uint bit() { return 1u << index % WARP; }
  void wake() { warp().runnable |= bit(); }
};

struct Block {
  uint index, live = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Vector4<uint>> shared;
  std::vector<Thread*> at_barrier[BARRIERS];
};

Warp& Thread::warp() { return block->warps[index / WARP]; }

struct Launch {
  void (*kernel)();
  uint shared_size;
  std::vector<Range> arrays;
  std::vector<Thread*> polling;
  uint64_t atomics = 1;
  size_t stacks_used = 0;
} launch;

uchar* const stacks = static_cast<uchar*>(
    mmap(nullptr, STACK_BYTES * MOST_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
         -1, 0));
void* scheduler[5];
Thread* current;
std::string fault;

// swapcontext would make a system call at every switch.
// noipa keeps callers from trusting a register to survive one.
[[noreturn, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void yield() {
  if (!__builtin_setjmp(current->resume)) jump(scheduler);
}

void wait() {
  current->warp().runnable &= ~current->bit();
  yield();
}

[[noreturn]] void fail(const char* what) {
  fault = std::string(what) + " in block " + std::to_string(current->block->index) + ", thread " +
          std::to_string(current->index);
  jump(scheduler);
}

void thread_main() {
  for (;;) {  // the next block to take this place reuses the fiber
    current->copy_groups.assign(1, {});
    current->polled_at = 0;
    launch.kernel();
    current->block->live--;
    wait();
  }
}

[[noreturn, gnu::noipa]] void enter_new_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + launch.stacks_used * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES - launch.stacks_used % 61 * 1088;  // staggered over the cache's sets
  launch.stacks_used++;
  current->has_stack = true;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
  __builtin_unreachable();
}

[[gnu::noipa]] void run(Thread& thread) {
  current = &thread;
  if (__builtin_setjmp(scheduler)) return;
  if (thread.has_stack) jump(thread.resume);
  enter_new_fiber();
}

void start(Block& block, uint index, uint threads) {
  block.index = index;
  block.live = threads;
  block.threads.resize(threads);
  block.warps.assign((threads + WARP - 1) / WARP, {});
  block.shared.assign(launch.shared_size / 16 + 1, {~0u, ~0u, ~0u, ~0u});
  for (uint i = 0; i < threads; i++) {
    block.threads[i].block = &block;
    block.threads[i].index = i;
    block.threads[i].wake();
  }
}

bool barrier(uint number, uint threads, bool vote) {
  if (number >= BARRIERS || threads % WARP) fail("a malformed barrier");
  auto& waiting = current->block->at_barrier[number];
  current->vote = vote;
  waiting.push_back(current);
  if (waiting.size() < threads) {
    wait();
    return current->vote;
  }
  bool any = std::any_of(waiting.begin(), waiting.end(), [](Thread* thread) { return thread->vote; });
  for (Thread* thread : waiting) thread->vote = any, thread->wake();
  waiting.clear();
  yield();
  return any;
}

bool within(uintptr_t address, size_t size, const void* first, size_t length) {
  return size <= length && address - uintptr_t(first) <= length - size;
}

void check_access(const void* pointer, size_t size, size_t alignment) {
  uintptr_t address = uintptr_t(pointer);
  if (within(address, size, stacks, STACK_BYTES * MOST_THREADS)) return;
  if (address % alignment) fail("a misaligned access");
  if (within(address, size, shared_memory(), launch.shared_size)) return;
  for (Range array : launch.arrays)
    if (address >= array.first && address + size <= array.end) return;
  fail("an access outside the arrays");
}

}  // namespace

// Kernels are built with -fsanitize=thread, only so that each of their loads and stores calls one of these.
#define ACCESS_HOOKS(size)                                                               \
  void __tsan_read##size(void* address) { check_access(address, size, size); }          \
  void __tsan_write##size(void* address) { check_access(address, size, size); }
#define UNDEFINED_HOOK(what) \
  void __ubsan_handle_##what(void*, void*, void*) { fail("undefined integer arithmetic (" #what ")"); }
extern "C" {
UNDEFINED_HOOK(add_overflow) UNDEFINED_HOOK(sub_overflow) UNDEFINED_HOOK(mul_overflow) UNDEFINED_HOOK(negate_overflow)
UNDEFINED_HOOK(divrem_overflow) UNDEFINED_HOOK(shift_out_of_bounds)
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
void __tsan_init() {}
}

Index block_index() { return {current->block->index}; }
Index thread_index() { return {current->index}; }
uchar* shared_memory() { return reinterpret_cast<uchar*>(current->block->shared.data()); }
uint __cvta_generic_to_shared(void* pointer) { return static_cast<uchar*>(pointer) - shared_memory() + SHARED_BASE; }

uchar* shared_bytes(uint address, uint size) {
  if (address % size) fail("a misaligned shared address");
  if (!within(address - SHARED_BASE, size, nullptr, launch.shared_size)) fail("an access outside shared memory");
  return shared_memory() + (address - SHARED_BASE);
}

void across_warp(void (*operation)(void* const*), void* operands) {
  Warp& warp = current->warp();
  if (warp.arrived && warp.operation != operation) fail("lanes that meet at different instructions");
  warp.operation = operation;
  warp.operands[current->index % WARP] = operands;
  if (++warp.arrived < WARP) return wait();
  operation(warp.operands);
  warp.arrived = 0;
  warp.runnable = ~0u;
  yield();
}

void __syncthreads() { __syncthreads_or(0); }
int __syncthreads_or(int predicate) { return barrier(0, current->block->threads.size(), predicate); }
void ptx_bar_sync(uint number, uint threads) { barrier(number, threads, false); }

void ptx_atom_relaxed_gpu_global_add_u32(uint& old, const void* address, uint amount) {
  check_access(address, 4, 4);
  yield();
  uint& word = *static_cast<uint*>(const_cast<void*>(address));
  old = word;
  word += amount;
  launch.atomics++;
  for (Thread* thread : launch.polling) thread->wake();
  launch.polling.clear();
  yield();
}

// A thread that polls sleeps until the next atomic, so a wait that could never end is found as a deadlock.
void ptx_ld_acquire_gpu_global_u32(uint& value, const void* address) {
  check_access(address, 4, 4);
  if (current->polled_at == launch.atomics) {
    launch.polling.push_back(current);
    wait();
  }
  current->polled_at = launch.atomics;
  value = *static_cast<const uint*>(address);
}

// The target holds NaN from the start of a copy to the wait for it: the device may write it at any time between.
void ptx_cp_async_cg_shared_global(uint target, const void* source, uint size, uint source_size) {
  if (size != 16 || source_size > size || uintptr_t(source) % size) fail("a misaligned or malformed cp.async");
  Copy copy{shared_bytes(target, size), {}, size};
  if (source_size) {
    check_access(source, source_size, size);
    std::memcpy(copy.bytes, source, source_size);
  }
  std::memset(copy.target, NAN_BYTE, size);
  current->copy_groups.back().push_back(copy);
}

void ptx_cp_async_commit_group() { current->copy_groups.emplace_back(); }

void ptx_cp_async_wait_group(uint still_pending) {
  for (auto& groups = current->copy_groups; groups.size() > still_pending + 1; groups.pop_front())
    for (Copy& copy : groups.front()) std::memcpy(copy.target, copy.bytes, copy.size);
}

// Blocks start in a shuffled order, at most `resident` at a time. Returns what went wrong, or "".
extern "C" const char* run_launch(void (*kernel)(), uint blocks, uint threads, uint shared_size, const Range* arrays,
                                  uint array_count, uint resident, uint seed) {
  launch = {kernel, shared_size, {arrays, arrays + array_count}};
  fault.clear();
  std::mt19937 random(seed);
  std::vector<uint> unstarted(blocks);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), random);
  std::vector<Block> places(std::min<size_t>(resident, MOST_THREADS / threads));
  std::vector<std::pair<Block*, int>> choices;  // a warp to run, or -1 to start a block
  for (;;) {
    choices.clear();
    for (Block& block : places) {
      if (!block.live && !unstarted.empty()) choices.push_back({&block, -1});
      for (size_t warp = 0; warp < block.warps.size(); warp++)
        if (block.warps[warp].runnable) choices.push_back({&block, warp});
    }
    if (choices.empty()) break;
    auto [block, warp] = choices[random() % choices.size()];
    if (warp < 0) {
      start(*block, unstarted.back(), threads);
      unstarted.pop_back();
      continue;
    }
    uint& runnable = block->warps[warp].runnable;
    for (uint rounds = 1 << random() % 12; rounds && runnable; rounds--)
      for (uint i = 0, order = random() % WARP; i < WARP; i++) {
        if (runnable >> (i ^ order) & 1) run(block->threads[warp * WARP + (i ^ order)]);
        if (!fault.empty()) return fault.c_str();
      }
  }
  for (Block& block : places)
    if (block.live) fault = "a deadlock in block " + std::to_string(block.index);
  return fault.c_str();
}
