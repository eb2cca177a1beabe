// What generated CUDA needs in order to compile as plain C++. The .cpp files here define it.
// A PTX instruction is a function of its operands, named "ptx_" and the instruction with "_" for "." and "::".
#pragma once
#include <stdint.h>

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;

template <class T> struct alignas(2 * sizeof(T)) Vector2 { T x, y; };
template <class T> struct alignas(4 * sizeof(T)) Vector4 { T x, y, z, w; };
#define VECTORS(T)                                                       \
  using T##2 = Vector2<T>;                                               \
  using T##4 = Vector4<T>;                                               \
  inline T##2 make_##T##2(T x, T y) { return {x, y}; }                   \
  inline T##4 make_##T##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int) VECTORS(uint) VECTORS(float)

#define __device__ static
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define blockIdx block_index()
#define threadIdx thread_index()

struct Index { uint x; };
Index block_index();
Index thread_index();
uchar* shared_memory();

template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
extern "C" float exp2f(float) noexcept, log2f(float) noexcept, sinf(float) noexcept, cosf(float) noexcept,
    fabsf(float) noexcept;

void __syncthreads();
int __syncthreads_or(int predicate);
void __syncwarp();
uint __ballot_sync(uint mask, int predicate);
uint __cvta_generic_to_shared(void* pointer);
inline int __any_sync(uint mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __ffs(uint value) { return __builtin_ffs(value); }

void shuffle(void* value, int size, int source_lane);
template <class T> T __shfl_sync(uint, T value, int lane, int) {
  shuffle(&value, sizeof value, lane & 31);
  return value;
}
template <class T> T __shfl_xor_sync(uint mask, T value, int bits, int width) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits, width);
}
template <class T> T __shfl_up_sync(uint mask, T value, uint step, int width) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < step ? 0 : step), width);
}

template <class Combine> int across_lanes(int value, Combine combine) {
  for (int bits = 1; bits < 32; bits *= 2) value = combine(value, __shfl_xor_sync(~0u, value, bits, 32));
  return value;
}
inline void ptx_redux_sync_add_s32(int& sum, int value, uint) {
  sum = across_lanes(value, [](int a, int b) { return a + b; });
}
inline void ptx_redux_sync_max_s32(int& most, int value, uint) { most = across_lanes(value, max<int>); }

// Launches never overlap here, and there is no cache.
inline void ptx_griddepcontrol_wait() {}
inline void ptx_griddepcontrol_launch_dependents() {}
inline void ptx_prefetch_global_L2(const void*) {}
#define ptx_prefetch_global_L1 ptx_prefetch_global_L2

void ptx_bar_sync(uint barrier, uint threads);
void ptx_bar_arrive(uint barrier, uint threads);
void ptx_atom_relaxed_gpu_global_add_u32(uint& old, const void* address, uint amount);
void peek(uint* words, uint count, const void* address);
void poke(const void* address, const uint* words, uint count);
inline void ptx_ld_relaxed_gpu_global_u32(uint& a, const void* address) { peek(&a, 1, address); }
inline void ptx_ld_relaxed_gpu_global_v2_u32(uint& a, uint& b, const void* address) {
  uint words[2];
  peek(words, 2, address), a = words[0], b = words[1];
}
inline void ptx_ld_relaxed_gpu_global_v4_u32(uint& a, uint& b, uint& c, uint& d, const void* address) {
  uint words[4];
  peek(words, 4, address), a = words[0], b = words[1], c = words[2], d = words[3];
}
template <class... Words> void ptx_st_relaxed_gpu_global_v2_u32(const void* address, Words... given) {
  const uint words[] = {given...};
  poke(address, words, sizeof...(given));
}
#define ptx_st_relaxed_gpu_global_u32 ptx_st_relaxed_gpu_global_v2_u32
#define ptx_st_relaxed_gpu_global_v4_u32 ptx_st_relaxed_gpu_global_v2_u32
void ptx_cp_async_cg_shared_global(uint target, const void* source, uint size, uint source_size);
#define ptx_cp_async_cg_shared_global_L2_128B ptx_cp_async_cg_shared_global
inline void ptx_cp_async_cg_shared_global_L2_cache_hint_L2_128B(uint target, const void* source, uint size,
                                                                uint source_size, uint64_t) {
  ptx_cp_async_cg_shared_global(target, source, size, source_size);
}
void ptx_cp_async_commit_group();
void ptx_cp_async_wait_group(uint still_pending);

inline void ptx_mov_b32(ushort& low, ushort& high, uint word) { low = word, high = word >> 16; }
void ptx_prmt_b32(uint& result, uint low, uint high, uint selector);
void ptx_cvt_f32_f16(float& result, ushort half);
void ptx_cvt_rn_f16x2_f32(uint& result, float high, float low);
void ptx_cvt_rn_bf16x2_f32(uint& result, float high, float low);
void ptx_cvt_rn_f16x2_e4m3x2(uint& result, ushort pair);
void ptx_cvt_rn_satfinite_e4m3x2_f32(ushort& result, float high, float low);
void ptx_ldmatrix_sync_aligned_m8n8_x4_shared_b16(uint&, uint&, uint&, uint&, uint address);
void ptx_ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(uint&, uint&, uint&, uint&, uint address);
void ptx_stmatrix_sync_aligned_m8n8_x4_shared_b16(uint address, uint, uint, uint, uint);
#define MMA(type)                                                                                                  \
  void ptx_mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(                                            \
      float& d0, float& d1, float& d2, float& d3, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, float c0,  \
      float c1, float c2, float c3)
MMA(f16);
MMA(bf16);
void ptx_mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(
    float& d0, float& d1, float& d2, float& d3, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, float c0,
    float c1, float c2, float c3);

// Hopper. build.py drops the qualifiers of these instructions.
struct CUtensorMap {
  const uchar* address;
  uint rank, element_bytes;
  int64_t extents[5], strides[4];
  uint box[5];
};
inline uint elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
void ptx_mbarrier_init(uint address, uint count);
void ptx_mbarrier_expect_tx(uint address, uint bytes);
void ptx_mbarrier_arrive(uint address, uint count = 1);
inline void ptx_mbarrier_arrive_expect_tx(uint address, uint bytes) {
  ptx_mbarrier_expect_tx(address, bytes), ptx_mbarrier_arrive(address);
}
void mbarrier_wait(uint address, uint parity);
void ptx_mapa_shared_cluster_u32(uint& there, uint own, uint rank);
inline void ptx_barrier_cluster_arrive() {}  // kernels wait straight after it
void ptx_barrier_cluster_wait();
// Then the coordinates, the mbarrier, and for a multicast the mask of blocks.
void tensor_copy(uint rank, bool multicast, uint target, const void* tensor_map, ...);
void wgmma(bool bfloat, uint columns, bool a_in_registers, ...);  // then PTX's operands, registers by address
void ptx_wgmma_fence_sync_aligned();
void ptx_wgmma_commit_group_sync_aligned();
void ptx_wgmma_wait_group_sync_aligned(uint still_running);
