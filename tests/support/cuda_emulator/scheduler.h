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

extern "C" {
extern Dim threadIdx, blockIdx, blockDim;
void sync_block();
void sync_warp();
int this_lane();
uint64_t shuffle(uint64_t value, int lane);
// Two halves in each word.
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c);
uint32_t pick_bytes(uint64_t bytes, uint32_t digits);
// mma.m16n8k16, of a lane's four words of A and two of B.
void multiply_fragments(float* sums, const uint32_t* operands);
// ldmatrix.x4.trans
void transpose_fragments(uint32_t* words, const void* row);
// cp.async of 16 bytes, which are zeros where `from` is null. They are NaN until it is finished.
void start_copy(void* to, const void* from);
void finish_copies();
[[noreturn]] void fail(const char* why);
}
