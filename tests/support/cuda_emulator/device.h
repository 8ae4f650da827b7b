// What the generated kernels need from CUDA C++, so that the host's compiler can build them.
#pragma once
#include <cmath>
#include <cstdint>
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
  *(uint*)&c = fma_pairs(*(uint*)&a, *(uint*)&b, *(uint*)&c);
  return c;
}
inline half2 __hmul2(half2 a, half2 b) { return __hfma2(a, b, {0, 0}); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf

template <class T> T from_lane(T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle(bits, lane);
  memcpy(&value, &bits, sizeof value);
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
  Fragment at;
};
inline void require_aligned(const void* data, size_t pitch_bytes) {
  if ((uintptr_t)data % 32 || pitch_bytes % 16) fail("a fragment's memory is misaligned");
}
#define EACH_ELEMENT \
  if (this_lane() == 0) for (int i = 0; i < 16; i++) for (int j = 0; j < 16; j++)
template <class F> void fill_fragment(F& f, float value) { EACH_ELEMENT f.at[i][j] = value; }
template <class F> void load_matrix_sync(F& f, const half* data, int pitch) {
  require_aligned(data, pitch * sizeof *data);
  load_fragment(f.at, data, F::by_row ? pitch : 1, F::by_row ? 1 : pitch);
}
template <class F> void store_matrix_sync(float* data, F& f, int pitch, layout_t) {
  require_aligned(data, pitch * sizeof *data);
  EACH_ELEMENT data[i * pitch + j] = f.at[i][j];
}
template <class C, class A, class B> void mma_sync(C& d, A& a, B& b, C& c) {
  multiply_fragments(d.at, a.at, b.at, c.at);
}
}  // namespace nvcuda::wmma

template <class... A> void copy_arguments(void (*)(A...), void** from, Call* call) {
  static_assert(sizeof...(A) <= sizeof call->arguments / 8 && ((sizeof(A) <= 8) && ...));
  int i = 0;
  ((memcpy(call->arguments + i, from[i], sizeof(A)), i++), ...);
}
template <class... A, size_t... I>
void apply(void (*kernel)(A...), const uint64_t* arguments, std::index_sequence<I...>) {
  kernel(*(A*)(arguments + I)...);
}
template <class... A> std::index_sequence_for<A...> indices(void (*)(A...));
#define ENTRY(name, threads)                                                                  \
  extern "C" void bind_##name(void** arguments, Dim block, Call* call) {                      \
    if (block.x * block.y * block.z > threads) fail("too many threads for " #name);           \
    copy_arguments(name, arguments, call);                                                    \
    call->run = [](const uint64_t* copies) { apply(name, copies, decltype(indices(name)){}); }; \
  }
