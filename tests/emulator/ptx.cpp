// Instructions that compute, with the fragment layouts of the PTX manual.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "machine.h"

namespace {

// A binary float format narrower than float32.
struct Format {
  int bits, fraction_bits, bias;
  uint largest, overflow, nan;  // codes: of the largest finite number, of what is too large, and of NaN
  std::vector<float> values = tabulate();

  std::vector<float> tabulate() const {
    std::vector<float> table(1 << bits);
    for (uint code = 0, sign = 1 << (bits - 1); code < sign; code++) {
      int exponent = code >> fraction_bits, fraction = code % (1 << fraction_bits);
      int steps = fraction + (exponent ? 1 << fraction_bits : 0);
      float size = std::ldexp(steps, std::max(exponent, 1) - bias - fraction_bits);
      table[code] = code <= largest ? size : code == overflow ? INFINITY : NAN;
      table[code | sign] = -table[code];
    }
    return table;
  }

  uint round(float value) const {
    uint sign = std::signbit(value) << (bits - 1);
    if (std::isnan(value)) return nan;
    if (std::isinf(value)) return sign | overflow;
    int exponent = std::max(value == 0 ? 0 : std::ilogb(value) + bias, 1);
    uint steps = std::nearbyint(std::ldexp(std::fabs(value), bias + fraction_bits - exponent));
    uint code = ((exponent - 1) << fraction_bits) + steps;
    return sign | (code > largest ? overflow : code);
  }

  uint round(float high, float low) const { return round(high) << bits | round(low); }
};

const Format f16{16, 10, 15, 0x7BFF, 0x7C00, 0x7FFF}, bf16{16, 7, 127, 0x7F7F, 0x7F80, 0x7FFF};
const Format saturating_e4m3{8, 3, 7, 0x7E, 0x7E, 0x7F};

template <class Operands> Operands& of(void* const* lanes, int lane) { return *static_cast<Operands*>(lanes[lane]); }

struct Shuffle { uint64_t given, taken; int source; };
struct Matrices { uchar* row; uint words[4]; };
struct Product { uint a[4], b[2]; float c[4]; };

template <bool transposed> void load_matrices(void* const* lanes) {
  for (int matrix = 0; matrix < 4; matrix++) {
    ushort tile[8][8];
    for (int row = 0; row < 8; row++) std::memcpy(tile[row], of<Matrices>(lanes, 8 * matrix + row).row, 16);
    for (int lane = 0; lane < WARP; lane++) {
      auto element = [&](int i) -> uint { return transposed ? tile[i][lane / 4] : tile[lane / 4][i]; };
      of<Matrices>(lanes, lane).words[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

template <bool transposed> void ldmatrix(uint& r0, uint& r1, uint& r2, uint& r3, uint address) {
  Matrices own{shared_bytes(address, 16)};
  across_warp(load_matrices<transposed>, &own);
  r0 = own.words[0], r1 = own.words[1], r2 = own.words[2], r3 = own.words[3];
}

template <const Format& format> void multiply(void* const* lanes) {
  float a[16][16], b[16][8], d[16][8] = {};
  for (int lane = 0; lane < WARP; lane++) {
    const Product& own = of<Product>(lanes, lane);
    for (int half = 0; half < 2; half++) {
      int group = lane / 4, inner = lane % 4 * 2 + half;
      auto value = [&](uint word) { return format.values[ushort(word >> 16 * half)]; };
      for (int i = 0; i < 4; i++) a[group + i % 2 * 8][inner + i / 2 * 8] = value(own.a[i]);
      for (int i = 0; i < 2; i++) b[inner + i * 8][group] = value(own.b[i]);
    }
  }
  for (int row = 0; row < 16; row++)
    for (int inner = 0; inner < 16; inner++)
      for (int column = 0; column < 8; column++) d[row][column] += a[row][inner] * b[inner][column];
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) of<Product>(lanes, lane).c[i] += d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

}  // namespace

const float* values_of_codes(bool bfloat) { return (bfloat ? bf16 : f16).values.data(); }

void __syncwarp() { across_warp([](void* const*) {}, nullptr); }

uint __ballot_sync(uint, int predicate) {
  uint word = predicate != 0;
  across_warp([](void* const* lanes) {
    uint votes = 0;
    for (int lane = 0; lane < WARP; lane++) votes |= of<uint>(lanes, lane) << lane;
    for (int lane = 0; lane < WARP; lane++) of<uint>(lanes, lane) = votes;
  }, &word);
  return word;
}

void shuffle(void* value, int size, int source_lane) {
  Shuffle own{0, 0, source_lane};
  std::memcpy(&own.given, value, size);
  across_warp([](void* const* lanes) {
    for (int lane = 0; lane < WARP; lane++)
      of<Shuffle>(lanes, lane).taken = of<Shuffle>(lanes, of<Shuffle>(lanes, lane).source).given;
  }, &own);
  std::memcpy(value, &own.taken, size);
}

void ptx_prmt_b32(uint& result, uint low, uint high, uint selector) {
  uint64_t bytes = uint64_t(high) << 32 | low;
  result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    uint byte = uchar(bytes >> 8 * (selector & 7));
    result |= (selector & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
}

void ptx_cvt_f32_f16(float& result, ushort half) { result = f16.values[half]; }
void ptx_cvt_rn_f16x2_f32(uint& result, float high, float low) { result = f16.round(high, low); }
void ptx_cvt_rn_bf16x2_f32(uint& result, float high, float low) { result = bf16.round(high, low); }
void ptx_cvt_rn_satfinite_e4m3x2_f32(ushort& result, float high, float low) {
  result = saturating_e4m3.round(high, low);
}
void ptx_cvt_rn_f16x2_e4m3x2(uint& result, ushort pair) {
  result = f16.round(saturating_e4m3.values[pair >> 8], saturating_e4m3.values[pair & 0xFF]);
}

void ptx_ldmatrix_sync_aligned_m8n8_x4_shared_b16(uint& r0, uint& r1, uint& r2, uint& r3, uint address) {
  ldmatrix<false>(r0, r1, r2, r3, address);
}
void ptx_ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(uint& r0, uint& r1, uint& r2, uint& r3, uint address) {
  ldmatrix<true>(r0, r1, r2, r3, address);
}

void ptx_stmatrix_sync_aligned_m8n8_x4_shared_b16(uint address, uint r0, uint r1, uint r2, uint r3) {
  Matrices own{shared_bytes(address, 16), {r0, r1, r2, r3}};
  across_warp([](void* const* lanes) {
    for (int matrix = 0; matrix < 4; matrix++)
      for (int lane = 0; lane < WARP; lane++)
        std::memcpy(of<Matrices>(lanes, 8 * matrix + lane / 4).row + lane % 4 * 4,
                    &of<Matrices>(lanes, lane).words[matrix], 4);
  }, &own);
}

#define DEFINE_MMA(type)                                       \
  MMA(type) {                                                  \
    Product own{{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}}; \
    across_warp(multiply<type>, &own);                         \
    d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3]; \
  }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)

void ptx_mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(
    float& d0, float& d1, float& d2, float& d3, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, float c0,
    float c1, float c2, float c3) {
  Product own{{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
  across_warp([](void* const* lanes) {
    auto value = [](uint word) { return double(__builtin_bit_cast(float, word & 0xFFFFE000)); };
    for (int lane = 0; lane < WARP; lane++)
      for (int i = 0; i < 4; i++) {
        double sum = of<Product>(lanes, lane).c[i];
        for (int inner = 0; inner < 8; inner++)
          sum += value(of<Product>(lanes, lane / 4 * 4 + inner % 4).a[i / 2 + inner / 4 * 2]) *
                 value(of<Product>(lanes, (lane % 4 * 2 + i % 2) * 4 + inner % 4).b[inner / 4]);
        of<Product>(lanes, lane).c[i] = sum;
      }
  }, &own);
  d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3];
}
