// Hopper's asynchronous instructions: mbarriers, tensor copies and wgmma, with the 128-byte swizzle only.
//
// Each takes effect as late as it may. A copy lands when a thread waits for its mbarrier, and its target holds NaN
// until then. A product reads its operands and writes its accumulator at the wait_group that retires it.
#include <cstdarg>
#include <cstring>
#include <map>
#include <vector>

#include "machine.h"

namespace {

constexpr uint ROW_BYTES = 128, CHUNK_BYTES = 16, GROUP_WARPS = 4, MOST_COLUMNS = 256, MOST_COUNT = (1 << 20) - 1;
constexpr uint64_t MBARRIER_MARK = 0xFFFF7FFFFFFF7FFF;  // NaN in every float format

struct RowCopy { uint target; const uchar* source; uint first, end; };  // bytes outside first..end are zero

struct Mbarrier {
  uint count, missing, phase = 0;
  int64_t missing_bytes = 0;
  std::vector<std::vector<RowCopy>> copies;
  std::vector<uint> sleepers;
};

// One thread's share of a wgmma.
struct Wgmma {
  const float* values;  // of each 16-bit code
  uint columns, group;
  uint64_t a_descriptor, b_descriptor, fingerprint;
  bool accumulate, negate, a_transposed, b_transposed;
  uint* a[4];
  float* d[MOST_COLUMNS / 2];
};

struct WgmmaQueue {
  std::vector<Wgmma> running;
  uint committed = 0, issued = 0, retiring = 0;
  bool fenced = false;
};

struct AsyncState {
  std::map<uint, Mbarrier> mbarriers;
  std::map<uint, WgmmaQueue> queues;
};

std::map<uint, AsyncState> async_states;

AsyncState& async_state() { return async_states[blockIdx.x]; }
WgmmaQueue& own_queue() { return async_state().queues[threadIdx.x]; }

uchar* swizzled_chunk(uint address) {
  return shared_bytes(address ^ address / ROW_BYTES % 8 * CHUNK_BYTES, CHUNK_BYTES);
}

Mbarrier& mbarrier_at(uint address) {
  auto found = async_state().mbarriers.find(address % RANK_STEP);
  if (found == async_state().mbarriers.end() || std::memcmp(shared_bytes(address, 8), &MBARRIER_MARK, 8))
    fail("an mbarrier that is not initialized, or is overwritten");
  return found->second;
}

void advance(Mbarrier& barrier) {
  if (barrier.missing) return;
  if (!barrier.missing_bytes) barrier.phase ^= 1, barrier.missing = barrier.count;
  for (uint thread : barrier.sleepers) wake_thread(thread);
  barrier.sleepers.clear();
}

void land_last_copy(Mbarrier& barrier) {
  for (const RowCopy& row : barrier.copies.back()) {
    uchar bytes[ROW_BYTES] = {};
    if (row.source) std::memcpy(bytes + row.first, row.source, row.end - row.first);
    for (uint at = 0; at < ROW_BYTES; at += CHUNK_BYTES)
      std::memcpy(swizzled_chunk(row.target + at), bytes + at, CHUNK_BYTES);
    barrier.missing_bytes -= ROW_BYTES;
  }
  barrier.copies.pop_back();
  advance(barrier);
}

// Row `row` of the box at `corner`, counting over all axes but the innermost.
RowCopy box_row(const CUtensorMap& map, const int* corner, uint row, uint target) {
  int64_t size = map.element_bytes, start = corner[0] * size, offset = 0;
  int64_t first = max<int64_t>(-start, 0), end = min<int64_t>(map.extents[0] * size - start, ROW_BYTES);
  for (uint axis = 1; axis < map.rank; row /= map.box[axis++]) {
    int64_t index = int64_t(corner[axis]) + row % map.box[axis];
    if (index < 0 || index >= map.extents[axis]) return {target};
    offset += index * map.strides[axis - 1];
  }
  if (first >= end) return {target};
  const uchar* source = map.address + offset + start + first;
  check_global_access(source, end - first);
  return {target, source, uint(first), uint(end)};
}

uint64_t fingerprint(const Wgmma& product) {
  uint64_t sum = 0;
  for (uint i = 0, bits; i < product.columns / 2; i++) std::memcpy(&bits, product.d[i], 4), sum = sum * 33 + bits;
  for (uint* word : product.a) sum = sum * 33 + (word ? *word : 0);
  return sum;
}

// Sets matrix[k][i] to element k of row (for A) or column (for B) `first + i` of an operand in shared memory.
template <uint width>
void read_operand(float (*matrix)[width], const float* values, uint64_t descriptor, bool transposed, uint first,
                  uint count) {
  if ((descriptor & ~0x3FFF3FFF3FFFull) != 1ull << 62) fail("a descriptor with stray bits, or another swizzle");
  auto field = [&](int bit) -> uint { return (descriptor >> bit & 0x3FFF) * CHUNK_BYTES; };
  uint start = field(0), panel_step = field(16), eight_rows_step = field(32);
  auto chunk = [&](uint row, uint column) {
    uint address = start + column / 64 * panel_step + row / 8 * eight_rows_step + row % 8 * ROW_BYTES + column % 64 * 2;
    return reinterpret_cast<const ushort*>(swizzled_chunk(address));
  };
  for (uint i = 0; i < count; i += transposed ? 8 : 1)
    for (uint k = 0; k < 16; k += transposed ? 1 : 8) {
      const ushort* codes = transposed ? chunk(k, first + i) : chunk(first + i, k);
      for (uint j = 0; j < 8; j++) (transposed ? matrix[k][i + j] : matrix[k + j][i]) = values[codes[j]];
    }
}

// The 16 rows of one warp.
void run_product(const Wgmma* const* lanes) {
  static float a[16][16], b[16][MOST_COLUMNS];
  const Wgmma& product = *lanes[0];
  for (int lane = 0; lane < WARP; lane++) {
    const Wgmma& own = *lanes[lane];
    if (own.a_descriptor != product.a_descriptor || own.b_descriptor != product.b_descriptor ||
        own.columns != product.columns || own.accumulate != product.accumulate)
      fail("lanes that disagree on a wgmma");
    for (int i = 0; own.a[0] && i < 8; i++)
      a[lane % 4 * 2 + i % 2 + i / 4 * 8][lane / 4 + i / 2 % 2 * 8] = own.values[ushort(*own.a[i / 2] >> i % 2 * 16)];
  }
  uint first_row = threadIdx.x / WARP % GROUP_WARPS * 16;
  if (!product.a[0]) read_operand(a, product.values, product.a_descriptor, product.a_transposed, first_row, 16);
  read_operand(b, product.values, product.b_descriptor, product.b_transposed, 0, product.columns);
  for (uint row = 0; row < 16; row++)
    for (uint first = 0; first < product.columns; first += 8) {
      float sums[8] = {};
      for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++) sums[j] += a[k][row] * b[k][first + j];
      for (int j = 0; j < 8; j++) {
        float& element = *lanes[row % 8 * 4 + j / 2]->d[first / 2 + row / 8 * 2 + j % 2];
        element = (product.accumulate ? element : 0) + (product.negate ? -sums[j] : sums[j]);
      }
    }
}

void retire_products(void* const* lanes) {
  auto queues = reinterpret_cast<WgmmaQueue* const*>(lanes);
  for (uint i = 0; i < queues[0]->retiring; i++) {
    const Wgmma* shares[WARP];
    for (int lane = 0; lane < WARP; lane++) {
      if (queues[lane]->retiring != queues[0]->retiring) fail("lanes that disagree on a wgmma");
      shares[lane] = &queues[lane]->running[i];
    }
    run_product(shares);
  }
}

}  // namespace

void forget_async_work() { async_states.clear(); }

void end_async_work() {
  AsyncState& state = async_state();
  for (auto& [address, barrier] : state.mbarriers)
    if (!barrier.copies.empty()) fail("a tensor copy that nobody waits for");
  for (auto& [thread, queue] : state.queues) {
    if (!queue.running.empty()) fail("a wgmma that nobody waits for");
    for (uint other = 0; other < GROUP_WARPS; other++)
      if (state.queues[thread ^ other * WARP].issued != queue.issued) fail("a wgmma by a part of a warpgroup");
  }
  async_states.erase(blockIdx.x);
}

void ptx_mbarrier_init(uint address, uint count) {
  if (count < 1 || count > MOST_COUNT) fail("a malformed mbarrier");
  std::memcpy(shared_bytes(address, 8), &MBARRIER_MARK, 8);
  async_state().mbarriers[address % RANK_STEP] = {count, count};
}

void ptx_mbarrier_expect_tx(uint address, uint bytes) {
  if ((mbarrier_at(address).missing_bytes += bytes) > MOST_COUNT) fail("an mbarrier that expects too many bytes");
}

void ptx_mbarrier_arrive(uint address, uint count) {
  bool last;
  in_block(address / RANK_STEP, [&] {
    Mbarrier& barrier = mbarrier_at(address);
    if (count > barrier.missing) fail("too many arrivals at an mbarrier");
    last = !(barrier.missing -= count);
    advance(barrier);
  });
  if (last) give_way();
}

void mbarrier_wait(uint address, uint parity) {
  if (parity > 1) fail("a parity that is neither 0 nor 1");
  for (Mbarrier& barrier = mbarrier_at(address); barrier.phase == parity;) {
    if (!barrier.missing && !barrier.copies.empty()) {
      land_last_copy(barrier);
      continue;
    }
    barrier.sleepers.push_back(threadIdx.x);
    sleep_at(parity ? "parity 1 of the mbarrier at byte" : "parity 0 of the mbarrier at byte",
             shared_bytes(address, 8) - shared_memory());
  }
}

void tensor_copy(uint rank, bool multicast, uint target, const void* tensor_map, ...) {
  const CUtensorMap& map = *static_cast<const CUtensorMap*>(tensor_map);
  if (rank != map.rank || target % ROW_BYTES) fail("a misaligned or malformed tensor copy");
  int corner[5];
  va_list operands;
  va_start(operands, tensor_map);
  for (uint axis = 0; axis < rank; axis++) corner[axis] = va_arg(operands, int);
  uint signal = va_arg(operands, uint), blocks = multicast ? va_arg(operands, uint) : 1 << target / RANK_STEP;
  va_end(operands);
  if (int64_t(corner[0]) * map.element_bytes % CHUNK_BYTES) fail("a tensor copy from a misaligned column");
  uint rows = 1;
  for (uint axis = 1; axis < rank; axis++) rows *= map.box[axis];
  for (; blocks; blocks &= blocks - 1)
    in_block(__builtin_ctz(blocks), [&] {
      Mbarrier& barrier = mbarrier_at(signal);
      auto& copy = barrier.copies.emplace_back();
      for (uint row = 0; row < rows; row++) {
        copy.push_back(box_row(map, corner, row, target + row * ROW_BYTES));
        std::memset(shared_bytes(copy.back().target, ROW_BYTES), NAN_BYTE, ROW_BYTES);
      }
      advance(barrier);
    });
}

void wgmma(bool bfloat, uint columns, bool a_in_registers, ...) {
  WgmmaQueue& queue = own_queue();
  if (!queue.fenced) fail("a wgmma with no fence before it");
  if (columns % 8 || columns > MOST_COLUMNS) fail("a malformed wgmma");
  Wgmma& product = queue.running.emplace_back();
  product.values = values_of_codes(bfloat), product.columns = columns, product.group = queue.committed;
  va_list operands;
  va_start(operands, a_in_registers);
  for (uint i = 0; i < columns / 2; i++) product.d[i] = va_arg(operands, float*);
  if (a_in_registers)
    for (uint*& word : product.a) word = va_arg(operands, uint*);
  else
    product.a_descriptor = va_arg(operands, uint64_t);
  product.b_descriptor = va_arg(operands, uint64_t);
  product.accumulate = va_arg(operands, uint);
  for (int operand = 0; operand < 2; operand++) product.negate ^= va_arg(operands, int) < 0;
  product.a_transposed = !a_in_registers && va_arg(operands, int);
  product.b_transposed = va_arg(operands, int);
  va_end(operands);
  product.fingerprint = fingerprint(product);
  queue.issued++;
}

void ptx_wgmma_fence_sync_aligned() { own_queue().fenced = true; }
void ptx_wgmma_commit_group_sync_aligned() { own_queue().committed++; }

void ptx_wgmma_wait_group_sync_aligned(uint still_running) {
  WgmmaQueue& queue = own_queue();
  queue.retiring = 0;
  for (const Wgmma& product : queue.running) {
    if (product.fingerprint != fingerprint(product)) fail("a write to the registers of a running wgmma");
    queue.retiring += product.group + still_running < queue.committed;
  }
  across_warp(retire_products, &queue);
  queue.running.erase(queue.running.begin(), queue.running.begin() + queue.retiring);
  for (Wgmma& product : queue.running) product.fingerprint = fingerprint(product);
  if (queue.running.empty()) queue.fenced = false;
}
