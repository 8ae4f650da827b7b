// Reductions over the lanes of a warp. A block is always 32 lanes by some warps.
#pragma once
#include <primitives.cuh>

namespace kiln {

constexpr unsigned ALL_LANES = ~0u;

// Combines the values of each LANES neighbouring lanes. All of them get the result.
template <int LANES = 32, class T, class Combine>
__device__ inline T all_reduce(T value, Combine combine) {
#pragma unroll
  for (int by = 1; by < LANES; by *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, by));
  return value;
}

template <int LANES = 32> __device__ inline float warp_sum(float value) {
  return all_reduce<LANES>(value, [](float a, float b) { return a + b; });
}

__device__ inline int thread_number() { return threadIdx.y * 32 + threadIdx.x; }

}  // namespace kiln
