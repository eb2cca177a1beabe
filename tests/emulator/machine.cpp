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
#include <utility>
#include <vector>

namespace {

constexpr size_t STACK_BYTES = 1 << 18, MOST_THREADS = 1 << 13;
constexpr uint SHARED_BASE = 1024;  // as on sm_90, which reserves the first kilobyte
constexpr int BARRIERS = 16;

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
  const void* polled;
  bool vote;
  std::pair<const char*, int> waits_at;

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
  uint passed_barrier[BARRIERS];  // threads that arrived and did not wait
  std::vector<Thread*> at_cluster_barrier;  // kept by a cluster's first block
};

Warp& Thread::warp() { return block->warps[index / WARP]; }

struct Launch {
  void (*kernel)();
  uint shared_size, cluster;
  std::vector<Range> arrays;
  std::vector<Thread*> polling;
  uint64_t stores = 1;  // that other blocks may wait for
  size_t stacks_used = 0;
  uint rounds = 0;  // left of the running warp's turn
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

void wait(const char* what, int number = -1) {
  current->waits_at = {what, number};
  current->warp().runnable &= ~current->bit();
  yield();
}

void thread_main() {
  for (;;) {  // the next block to take this place reuses the fiber
    current->copy_groups.assign(1, {});
    current->polled_at = 0;
    launch.kernel();
    if (!--current->block->live) end_async_work();
    wait("the end");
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
  std::fill_n(block.passed_barrier, BARRIERS, 0);
  block.threads.resize(threads);
  block.warps.assign((threads + WARP - 1) / WARP, {});
  block.shared.assign(launch.shared_size / 16 + 1, {~0u, ~0u, ~0u, ~0u});
  for (uint i = 0; i < threads; i++) {
    block.threads[i].block = &block;
    block.threads[i].index = i;
    block.threads[i].wake();
  }
}

void check_barrier(uint number, uint threads) {
  if (number >= BARRIERS || threads % WARP) fail("a malformed barrier");
}

bool open_if_full(uint number, uint threads) {
  auto& waiting = current->block->at_barrier[number];
  if (waiting.size() + current->block->passed_barrier[number] < threads) return false;
  bool any = std::any_of(waiting.begin(), waiting.end(), [](Thread* thread) { return thread->vote; });
  for (Thread* thread : waiting) thread->vote = any, thread->wake();
  waiting.clear();
  current->block->passed_barrier[number] = 0;
  return true;
}

bool barrier(uint number, uint threads, bool vote) {
  check_barrier(number, threads);
  current->vote = vote;
  current->block->at_barrier[number].push_back(current);
  open_if_full(number, threads) ? yield() : wait("barrier", number);
  return current->vote;
}

std::string who_waits_where(const Block& block) {
  std::string text;
  for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
    auto [what, number] = block.threads[first].waits_at;
    while (end < block.threads.size() && block.threads[end].waits_at == block.threads[first].waits_at) end++;
    text += "\n  threads " + std::to_string(first) + " to " + std::to_string(end - 1) + " at " + what;
    if (number >= 0) text += " " + std::to_string(number);
  }
  return text;
}

void announce_store() {
  launch.stores++;
  for (Thread* thread : launch.polling) thread->wake();
  launch.polling.clear();
}

// A cluster's blocks have consecutive places.
Block& block_of_rank(uint rank) { return *(current->block - current->block->index % launch.cluster + rank); }

bool within(uintptr_t address, size_t size, const void* first, size_t length) {
  return size <= length && address - uintptr_t(first) <= length - size;
}

void check_access(const void* pointer, size_t size, size_t alignment) {
  uintptr_t address = uintptr_t(pointer);
  if (within(address, size, stacks, STACK_BYTES * MOST_THREADS)) return;
  if (address % alignment) fail("a misaligned access");
  if (within(address, size, shared_memory(), launch.shared_size)) return;
  check_global_access(pointer, size);
}

}  // namespace

void fail(const char* what) {
  fault = std::string(what) + " in block " + std::to_string(current->block->index) + ", thread " +
          std::to_string(current->index);
  jump(scheduler);
}

void check_global_access(const void* pointer, uint size) {
  for (Range array : launch.arrays)
    if (uintptr_t(pointer) >= array.first && uintptr_t(pointer) + size <= array.end) return;
  fail("an access outside the arrays");
}

void sleep_at(const char* what, int number) { wait(what, number); }
void wake_thread(uint index) { current->block->threads[index].wake(); }

void give_way() {
  launch.rounds = 1;
  yield();
}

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
void* __tsan_memcpy(void* target, const void* source, size_t size) {  // Clang's copy of a vector
  check_access(target, size, size), check_access(source, size, size);
  return memcpy(target, source, size);
}
void* __tsan_memset(void* target, int byte, size_t size) {
  check_access(target, size, 1);
  return memset(target, byte, size);
}
void __tsan_init() {}
}

Index block_index() { return {current->block->index}; }
Index thread_index() { return {current->index}; }
uchar* shared_memory() { return reinterpret_cast<uchar*>(current->block->shared.data()); }

uint __cvta_generic_to_shared(void* pointer) {
  return static_cast<uchar*>(pointer) - shared_memory() + SHARED_BASE + blockIdx.x % launch.cluster * RANK_STEP;
}

void in_block(uint rank, const std::function<void()>& action) {
  if (rank >= launch.cluster) fail("a block outside the cluster");
  if (!block_of_rank(rank).live) fail("an access to a block that has ended");
  Thread* own = std::exchange(current, &block_of_rank(rank).threads[0]);
  action();
  current = own;
}

void ptx_mapa_shared_cluster_u32(uint& there, uint own, uint rank) { there = own % RANK_STEP + rank * RANK_STEP; }

void ptx_barrier_cluster_wait() {
  auto& waiting = block_of_rank(0).at_cluster_barrier;
  waiting.push_back(current);
  if (waiting.size() < launch.cluster * current->block->threads.size()) return wait("the cluster's barrier");
  for (Thread* thread : std::exchange(waiting, {})) thread->wake();
}

uchar* shared_bytes(uint address, uint size) {
  address %= RANK_STEP;
  if (address % size) fail("a misaligned shared address");
  if (!within(address - SHARED_BASE, size, nullptr, launch.shared_size)) fail("an access outside shared memory");
  return shared_memory() + (address - SHARED_BASE);
}

void across_warp(void (*operation)(void* const*), void* operands) {
  Warp& warp = current->warp();
  if (warp.arrived && warp.operation != operation) fail("lanes that meet at different instructions");
  warp.operation = operation;
  warp.operands[current->index % WARP] = operands;
  if (++warp.arrived < WARP) return wait("a warp-wide instruction");
  operation(warp.operands);
  warp.arrived = 0;
  warp.runnable = ~0u;
  yield();
}

void __syncthreads() { __syncthreads_or(0); }
int __syncthreads_or(int predicate) { return barrier(0, current->block->threads.size(), predicate); }
void ptx_bar_sync(uint number, uint threads) { barrier(number, threads, false); }

void ptx_bar_arrive(uint number, uint threads) {
  check_barrier(number, threads);
  uint operands[] = {number, threads};
  across_warp([](void* const* lanes) {
    const uint* operands = static_cast<uint*>(lanes[0]);
    current->block->passed_barrier[operands[0]] += WARP;
    open_if_full(operands[0], operands[1]);
  }, operands);
}

void ptx_atom_relaxed_gpu_global_add_u32(uint& old, const void* address, uint amount) {
  check_access(address, 4, 4);
  yield();
  uint& word = *static_cast<uint*>(const_cast<void*>(address));
  old = word;
  word += amount;
  announce_store();
  yield();
}

// A thread that reads the same place again with no store between sleeps until the next one, so a wait that could
// never end is found as a deadlock.
void peek(uint* words, uint count, const void* address) {
  check_access(address, 4 * count, 4 * count);
  if (current->polled_at == launch.stores && current->polled == address) {
    launch.polling.push_back(current);
    wait("a poll of global memory");
  }
  if (current->polled_at != launch.stores) current->polled_at = launch.stores, current->polled = nullptr;
  std::memcpy(words, address, 4 * count);
  if (!current->polled && std::count(words, words + count, ~0u)) current->polled = address;
}

void poke(const void* address, const uint* words, uint count) {
  check_access(address, 4 * count, 4 * count);
  std::memcpy(const_cast<void*>(address), words, 4 * count);
  announce_store();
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

// Clusters start in a shuffled order, at most `resident` at a time. Returns what went wrong, or "".
extern "C" const char* run_launch(void (*kernel)(), uint blocks, uint cluster, uint threads, uint shared_size,
                                  const Range* arrays, uint array_count, uint resident, uint seed) {
  launch = {kernel, shared_size, cluster, {arrays, arrays + array_count}};
  fault.clear();
  forget_async_work();
  std::mt19937 random(seed);
  std::vector<uint> unstarted(blocks / cluster);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), random);
  std::vector<Block> places(cluster * std::min<size_t>(resident, MOST_THREADS / threads / cluster));
  std::vector<std::pair<Block*, int>> choices;  // a warp to run, or -1 to start a cluster
  auto ended = [](const Block& block) { return !block.live; };
  for (;;) {
    choices.clear();
    for (Block& block : places) {
      if ((&block - places.data()) % cluster == 0 && !unstarted.empty() && std::all_of(&block, &block + cluster, ended))
        choices.push_back({&block, -1});
      for (size_t warp = 0; warp < block.warps.size(); warp++)
        if (block.warps[warp].runnable) choices.push_back({&block, warp});
    }
    if (choices.empty()) break;
    auto [block, warp] = choices[random() % choices.size()];
    if (warp < 0) {
      for (uint rank = 0; rank < cluster; rank++) start(block[rank], unstarted.back() * cluster + rank, threads);
      unstarted.pop_back();
      continue;
    }
    uint& runnable = block->warps[warp].runnable;
    for (launch.rounds = 1 << random() % 12; launch.rounds && runnable; launch.rounds--)
      for (uint i = 0, order = random() % WARP; i < WARP; i++) {
        if (runnable >> (i ^ order) & 1) run(block->threads[warp * WARP + (i ^ order)]);
        if (!fault.empty()) return fault.c_str();
      }
  }
  for (Block& block : places)
    if (block.live) fault = "a deadlock in block " + std::to_string(block.index) + who_waits_where(block);
  return fault.c_str();
}
