// What the generated kernels need from CUDA C++, so that the host's compiler can build them.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __threadfence()
#define __launch_bounds__(...)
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
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
inline uint __float_as_uint(float x) { return *(uint*)&x; }
inline float __uint_as_float(uint x) { return *(float*)&x; }
inline uint atomicAdd(uint* at, uint more) { return std::exchange(*at, *at + more); }
inline uint atomicInc(uint* at, uint last) { return std::exchange(*at, *at >= last ? 0 : *at + 1); }

template <class T> T from_lane(T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle(bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T> T __shfl_sync(uint, T value, int lane, int width = 32) {
  return from_lane(value, this_lane() / width * width + lane % width);
}
template <class T> T __shfl_xor_sync(uint, T value, int bits) { return from_lane(value, this_lane() ^ bits); }
template <class T> T __shfl_up_sync(uint, T value, int delta) {
  return from_lane(value, this_lane() - (this_lane() >= delta ? delta : 0));
}
template <class T> T __shfl_down_sync(uint, T value, int delta, int width) {
  return from_lane(value, this_lane() + (this_lane() % width + delta < width ? delta : 0));
}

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
