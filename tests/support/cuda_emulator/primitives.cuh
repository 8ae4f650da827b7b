// The twin of the kernels' primitives.cuh. The driver has the instructions that take time.
#pragma once
#include "device.h"

namespace kiln {

inline void mma(float (&c)[4], uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
  const uint32_t operands[6] = {a0, a1, a2, a3, b0, b1};
  multiply_fragments(c, operands);
}
inline uint4 load_transposed(const uint4* row) {
  uint4 words;
  transpose_fragments(&words.x, row);
  return words;
}
inline void copy_async(uint4* to, const uint4* from, bool real = true) { start_copy(to, real ? from : nullptr); }
inline void await_copies() { finish_copies(); }
inline uint4 load_once(const uint4* from) { return *from; }
inline float load_shared_result(const float* from) { return *from; }
inline uint masked(uint bits, uint mask, uint more) { return bits & mask | more; }
inline uint permute_bytes(uint low, uint high, uint digits) { return pick_bytes((uint64_t)high << 32 | low, digits); }
inline uint pair(float low, float high) { return __pack_half2(low, high); }
inline uint fma_pairs(uint a, uint b, uint c) { return ::fma_pairs(a, b, c); }
inline uint scale_pair(uint a, half scale) { return ::fma_pairs(a, __pack_half2(scale, scale), 0x80008000); }

}  // namespace kiln
