// What a running kernel may ask of the emulated device.
//
// Optimizing every kernel would take longer than running it. So the instructions in which kernels
// spend their time are in the driver, which is built once and optimized.
#pragma once
#include <cstdint>

#ifdef __aarch64__
typedef __fp16 half;
#else
typedef _Float16 half;
#endif
struct Dim { unsigned x, y, z; };
// A kernel with a copy of its arguments, so that a graph can launch it again.
struct Call {
  void (*run)(const uint64_t* arguments);
  uint64_t arguments[64];
};
typedef float Fragment[16][16];

extern "C" {
extern Dim threadIdx, blockIdx, blockDim;
void sync_block();
void sync_warp();
int this_lane();
uint64_t shuffle(uint64_t value, int lane);
// Two halves in each word.
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c);
void load_fragment(Fragment to, const half* data, int row_pitch, int column_pitch);
void multiply_fragments(Fragment d, const Fragment a, const Fragment b, const Fragment c);
[[noreturn]] void fail(const char* why);
}
