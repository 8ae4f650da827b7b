// What the generated kernels need from CUDA C++, so that the host's compiler can build them.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(n)
#define __syncthreads() sync_block()
#define __syncwarp() sync_warp()
#define __activemask() 0xffffffffu
#define __float2half_rn(x) ((half)(x))

#ifdef __aarch64__
typedef __fp16 half;
#else
typedef _Float16 half;
#endif
typedef unsigned int uint;
typedef unsigned char uchar;

#define VECTORS(name, type)                                                     \
  struct alignas(2 * sizeof(type)) name##2 { type x, y; };                      \
  struct alignas(sizeof(type) > 4 ? 16 : 4 * sizeof(type)) name##4 { type x, y, z, w; }; \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; }              \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTORS(half, half)
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, uint)
VECTORS(ushort, unsigned short)
VECTORS(longlong, long long)

inline uint __pack_half2(half x, half y) {
  half2 pair{x, y};
  uint bits;
  memcpy(&bits, &pair, 4);
  return bits;
}
inline half2 __hfma2(half2 a, half2 b, half2 c) {
  return {(half)((double)a.x * b.x + c.x), (half)((double)a.y * b.y + c.y)};
}
inline half2 __hmul2(half2 a, half2 b) { return __hfma2(a, b, {0, 0}); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf

template <class T> T from_lane(T value, int lane) {
  memcpy(warp_slot(this_lane()), &value, sizeof value);
  sync_warp();
  memcpy(&value, warp_slot(lane), sizeof value);
  sync_warp();
  return value;
}
template <class T> T __shfl_sync(uint, T value, int lane, int width) {
  return from_lane(value, this_lane() / width * width + lane % width);
}
template <class T> T __shfl_down_sync(uint, T value, int delta, int width) {
  return from_lane(value, this_lane() + (this_lane() % width + delta < width ? delta : 0));
}

// A warp shares a fragment. Here its first lane holds all of it.
namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };
template <class Use, int M, int N, int K, class T, class Layout = row_major> struct fragment {
  static constexpr bool by_row = std::is_same_v<Layout, row_major>;
  float at[16][16];
};
inline void require_aligned(const void* data, size_t pitch_bytes) {
  if ((uintptr_t)data % 32 || pitch_bytes % 16) fail("a fragment's memory is misaligned");
}
#define EACH_ELEMENT \
  for (int i = 0; i < 16 * (this_lane() == 0); i++) for (int j = 0; j < 16; j++)
template <class F> void fill_fragment(F& f, float value) { EACH_ELEMENT f.at[i][j] = value; }
template <class F> void load_matrix_sync(F& f, const half* data, int pitch) {
  require_aligned(data, pitch * sizeof *data);
  EACH_ELEMENT f.at[i][j] = F::by_row ? data[i * pitch + j] : data[j * pitch + i];
}
template <class F> void store_matrix_sync(float* data, F& f, int pitch, layout_t) {
  require_aligned(data, pitch * sizeof *data);
  EACH_ELEMENT data[i * pitch + j] = f.at[i][j];
}
template <class C, class A, class B> void mma_sync(C& d, A& a, B& b, C& c) {
  EACH_ELEMENT {
    float sum = c.at[i][j];
    for (int k = 0; k < 16; k++) sum += a.at[i][k] * b.at[k][j];
    d.at[i][j] = sum;
  }
}
}  // namespace nvcuda::wmma

// A launch copies its arguments, so that a graph can make it again.
template <class... A, size_t... I>
Call bind(void (*kernel)(A...), void** arguments, std::index_sequence<I...>) {
  return [=](A... copies) -> Call { return [=] { kernel(copies...); }; }(*(A*)arguments[I]...);
}
template <class... A> Call bind(void (*kernel)(A...), void** arguments) {
  return ::bind(kernel, arguments, std::index_sequence_for<A...>{});
}
#define ENTRY(name, threads)                                                \
  extern "C" void bind_##name(void** arguments, Dim block, Call* call) {    \
    if (block.x * block.y * block.z > threads) fail("too many threads for " #name); \
    *call = ::bind(name, arguments);                                        \
  }
