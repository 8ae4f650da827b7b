// An adapter's low-rank term: B (A x + bias). `runtime/engine/lora.py` has an adapter's layout.
//
// L stacks up to three modules, of which the second and third begin at the rows L::second and
// L::third. `shrink` multiplies by A, and a linear kernel's epilogue by B.
#pragma once
#include <warp.cuh>

namespace kiln {

struct alignas(16) EightHalves {
  half values[8];
};

template <class L> struct Lora {
  const void *adapters, *module;  // each token's adapter, and the number of the first module
  void* shrunk;

  struct Matrices {
    const half *a, *b, *bias;
    int rank;
  };

  __device__ static int first_row(int stacked) {
    return stacked == 0 ? 0 : stacked == 1 ? L::second : stacked == 2 ? L::third : L::rows;
  }

  __device__ long long adapter_of(int token) const { return ((const long long*)adapters)[token]; }

  __device__ float* shrunk_of(int token, int stacked) const {
    return (float*)shrunk + ((size_t)token * L::modules + stacked) * L::max_rank;
  }

  __device__ Matrices find(long long adapter, int stacked) const {
    const int2 place = ((const int2*)adapter)[*(const int*)module + stacked];
    const size_t rows = (first_row(stacked + 1) - first_row(stacked) + 7) / 8 * 8;
    const half *a = (const half*)adapter + 8 * (size_t)place.x, *b = a + (size_t)place.y * L::columns;
    return {a, b, b + rows * place.y, place.y};
  }

  // What a token's adapter adds to a row.
  __device__ float expand(int token, int row) const {
    const int stacked = (row >= L::second) + (row >= L::third);
    const Matrices own = find(adapter_of(token), stacked);
    const auto* b = (const EightHalves*)(own.b + (size_t)(row - first_row(stacked)) * own.rank);
    const auto* x = (const float4*)shrunk_of(token, stacked);
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < own.rank / 8; i++) {
      const EightHalves w = b[i];
      const float4 low = x[2 * i], high = x[2 * i + 1];
      const float inputs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int j = 0; j < 8; j++) sum = fmaf((float)w.values[j], inputs[j], sum);
    }
    return sum;
  }
};

template <class L> struct Shrink {
  const void* x;
  Lora<L> lora;
  int tokens;
};

// A block takes eight tokens, one module, and sixteen ranks at a time. Its warps share the columns.
// It multiplies all its tokens by each adapter among them, and keeps each token's own results.
template <class L> __device__ inline void shrink(const Shrink<L>& on) {
  constexpr int EIGHTS = L::columns / 8;
  __shared__ float parts[L::warps][4][32];
  const int lane = threadIdx.x, g = lane / 4, t = lane % 4, warp = threadIdx.y;
  const int first = 8 * blockIdx.x, count = min(on.tokens - first, 8), stacked = blockIdx.y;
  const uint4* x = (const uint4*)on.x + (size_t)(first + g) * EIGHTS;
#pragma unroll 1
  for (int leader = 0; leader < count; leader++) {
    const long long adapter = on.lora.adapter_of(first + leader);
    bool is_new = adapter;
    for (int n = 0; n < leader; n++) is_new &= on.lora.adapter_of(first + n) != adapter;
    if (!is_new) continue;
    const auto own = on.lora.find(adapter, stacked);
#pragma unroll 1
    for (int rank = 16 * blockIdx.z; rank < own.rank; rank += 16 * L::shares) {
      const uint4* a = (const uint4*)own.a + (size_t)(rank + g) * EIGHTS;
      float sums[4] = {};
#pragma unroll 4
      for (int start = 4 * warp; start < EIGHTS; start += 4 * L::warps) {
        const int eight = start + t;
        const bool real = eight < EIGHTS;
        const uint4 low = real ? a[eight] : uint4{};
        const uint4 high = real && rank + 8 < own.rank ? a[8 * EIGHTS + eight] : uint4{};
        const uint4 inputs = real && g < count ? x[eight] : uint4{};
        mma(sums, low.x, high.x, low.y, high.y, inputs.x, inputs.y);
        mma(sums, low.z, high.z, low.w, high.w, inputs.z, inputs.w);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) parts[warp][i][lane] = sums[i];
      __syncthreads();
      const int row = rank + g + warp / 2 * 8, token = 2 * t + warp % 2;
      if (warp < 4 && row < own.rank && token < count && on.lora.adapter_of(first + token) == adapter) {
        float sum = (float)own.bias[row];
#pragma unroll
        for (int w = 0; w < L::warps; w++) sum += parts[w][warp][lane];
        on.lora.shrunk_of(first + token, stacked)[row] = sum;
      }
      __syncthreads();
    }
  }
}

// The float32 formats. A block takes one token and one module, and a warp one rank at a time.
template <class L> __device__ inline void shrink_float32(const Shrink<L>& on) {
  const int token = blockIdx.x, stacked = blockIdx.y;
  if (!on.lora.adapter_of(token)) return;
  const auto own = on.lora.find(on.lora.adapter_of(token), stacked);
  const float* x = (const float*)on.x + (size_t)token * L::columns;
  for (int row = L::warps * blockIdx.z + threadIdx.y; row < own.rank; row += L::warps * L::shares) {
    float sum = 0;
    for (int i = threadIdx.x; i < L::columns; i += 32) sum = fmaf((float)own.a[row * L::columns + i], x[i], sum);
    sum = warp_sum(sum);
    if (threadIdx.x == 0) on.lora.shrunk_of(token, stacked)[row] = sum + (float)own.bias[row];
  }
}

}  // namespace kiln
