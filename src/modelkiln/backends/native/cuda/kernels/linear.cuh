// Linear layers: out = x @ weights.T, and the epilogue. L has the constants of `cuda/linear.py`.
//
// Weights are the first operand of `mma` and tokens the second. Lane (g, t) loads one whole run from
// rows g and g + 8, and token g's inputs at the same columns, so weights go from global memory to
// registers and never touch shared memory. In a gated layer, row g + 8 is the partner of row g.
#pragma once
#include <dequantize.cuh>
#include <lora.cuh>
#include <warp.cuh>

namespace kiln {

enum class Activation { none, silu, gelu, gelu_tanh };

template <Activation A> __device__ inline float activate(float x) {
  if (A == Activation::silu) return x / (1 + expf(-x));
  if (A == Activation::gelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // 1 + tanh(y) is 2 / (1 + exp(-2y)), which cannot overflow into NaN.
  if (A == Activation::gelu_tanh) return x / (1 + expf(-1.59576912f * (x + 0.044715f * x * x * x)));
  return x;
}

// Some neighbouring tokens that have one matrix, and that matrix's first row among all experts'.
struct Tokens {
  int first, count, row;
};

// Whether adapters change a layer. A constexpr variable would leave a symbol in every library.
template <class L, class = void> struct HasLora { enum { value = false }; };
template <class L> struct HasLora<L, decltype(void(L::modules))> { enum { value = true }; };

// A kernel's arguments. Those that the layer lacks are null.
template <class L> struct Linear {
  static constexpr int SIDES = 1 + L::gated, OUTPUTS = L::rows / SIDES;
  const void *x, *codes, *scales, *bias, *residual;
  const void *starts, *chosen;  // where each expert's tokens begin, and each token's expert
  void* out;
  int tokens;
  Lora<L> lora;

  __device__ int start_of(int expert) const { return ((const int*)starts)[expert]; }

  // This block's tokens. Experts have a block for each token, and every WIDTH-th does the work.
  template <int WIDTH> __device__ Tokens few() const {
    const int block = blockIdx.x;
    if (!L::experts) return {block * WIDTH, min(tokens - block * WIDTH, WIDTH), 0};
    const int expert = ((const int*)chosen)[block];
    const bool leads = (block - start_of(expert)) % WIDTH == 0;
    return {block, leads ? min(start_of(expert + 1) - block, WIDTH) : 0, expert * L::rows};
  }

  __device__ static int row_of(int output, int side) { return min(output, OUTPUTS - 1) + side * OUTPUTS; }

  // The epilogue. `partner` is the sum of the second row, in a gated layer.
  __device__ void finish(int token, int output, float sum, float partner) const {
    if constexpr (HasLora<L>::value != 0)
      if (lora.adapter_of(token)) {
        sum += lora.expand(token, output);
        if (L::gated) partner += lora.expand(token, OUTPUTS + output);
      }
    if (L::has_bias) {
      const auto* biases = (const typename L::Bias*)bias;
      sum += (float)biases[output];
      if (L::gated) partner += (float)biases[OUTPUTS + output];
    }
    sum = activate<L::activation>(sum);
    if (L::gated) sum *= partner;
    sum *= L::output_scale;
    const size_t at = (size_t)token * OUTPUTS + output;
    if (L::has_residual) sum += ((const float*)residual)[at];
    ((typename L::Out*)out)[at] = (typename L::Out)sum;
  }
};

// A warp's 16 M rows by 8 N tokens.
template <class L, int M, int N> struct Tile {
  using Run = typename L::Format;
  using Runs = Run[2 * M];
  static constexpr int OUTPUTS = 16 * M / Linear<L>::SIDES;
  const Linear<L>& on;
  const Tokens tokens;
  const int first;  // the first output
  float sums[M][N][4] = {};

  // This lane's rows are counted by r: 2m is row g of the mth sixteen, and 2m + 1 row g + 8.
  __device__ int output(int r) const { return first + (L::gated ? r / 2 : r) * 8 + threadIdx.x / 4; }
  __device__ int row(int r) const { return tokens.row + on.row_of(output(r), L::gated ? r % 2 : 0); }

  __device__ void load(Runs& runs, int run) const {
#pragma unroll
    for (int r = 0; r < 2 * M; r++) runs[r].load(on.codes, on.scales, row(r), min(run, Run::RUNS - 1));
  }

  // input(n, j) gives the eight inputs of token 8n + g that face weights 8j of this lane's runs.
  template <class Input> __device__ void add(const Runs& runs, Input input) {
#pragma unroll
    for (int j = 0; j < Run::EIGHTS; j++) {
      unsigned w[2 * M][4];
#pragma unroll
      for (int r = 0; r < 2 * M; r++) runs[r].unpack(j, w[r]);
#pragma unroll
      for (int n = 0; n < N; n++) {
        const uint4 x = input(n, j);
#pragma unroll
        for (int m = 0; m < M; m++) {
          const unsigned *low = w[2 * m], *high = w[2 * m + 1];
          mma(sums[m][n], low[0], high[0], low[1], high[1], x.x, x.y);
          mma(sums[m][n], low[2], high[2], low[3], high[3], x.z, x.w);
        }
      }
    }
  }

  // Stores what rows 2m and 2m + 1 give for one of the tile's tokens.
  __device__ void finish(int m, int token, float low, float high) const {
    if (token >= tokens.count) return;
    low *= Run::row_scale(on.scales, row(2 * m));
    high *= Run::row_scale(on.scales, row(2 * m + 1));
    if (output(2 * m) < on.OUTPUTS) on.finish(tokens.first + token, output(2 * m), low, high);
    if (!L::gated && output(2 * m + 1) < on.OUTPUTS) on.finish(tokens.first + token, output(2 * m + 1), high, 0);
  }
};

// Up to eight tokens at the cost of one. A block's warps share the columns of its 16 M rows, and
// add up in an order that depends on neither M nor the other tokens.
template <class L> __device__ inline void gemv(const Linear<L>& on) {
  using Run = typename L::Format;
  constexpr int M = L::sixteens, STRIDE = 4 * L::warps, AHEAD = Run::RUNS > STRIDE ? 2 : 1;
  __shared__ float parts[L::warps][M][4][32];
  const int lane = threadIdx.x, g = lane / 4, t = lane % 4, warp = threadIdx.y;
  const Tokens tokens = on.template few<8>();
  if (!tokens.count) return;
  Tile<L, M, 1> tile{on, tokens, (int)blockIdx.y * Tile<L, M, 1>::OUTPUTS};
  const uint4* x = (const uint4*)on.x + (size_t)(tokens.first + g) * (L::columns / 8);
#pragma unroll 1
  for (int first = 4 * warp; first < Run::RUNS; first += STRIDE * AHEAD) {
    Run runs[AHEAD][2 * M];
#pragma unroll
    for (int a = 0; a < AHEAD; a++) tile.load(runs[a], first + a * STRIDE + t);
#pragma unroll
    for (int a = 0; a < AHEAD; a++)
      tile.add(runs[a], [&](int, int j) {
        const int eight = (first + a * STRIDE + t) * Run::EIGHTS + j;
        return g < tokens.count && eight < L::columns / 8 ? x[eight] : uint4{};
      });
  }
#pragma unroll
  for (int i = 0; i < 4 * M; i++) parts[warp][i / 4][i % 4][lane] = tile.sums[i / 4][0][i % 4];
  __syncthreads();
  if (warp >= 2 * M) return;
  const int m = warp / 2, odd = warp % 2;
  float low = 0, high = 0;
#pragma unroll
  for (int w = 0; w < L::warps; w++) low += parts[w][m][odd][lane], high += parts[w][m][2 + odd][lane];
  tile.finish(m, 2 * t + odd, low, high);
}

// One tile of many tokens. A block's warps have other rows, and share the inputs, whose next
// columns are copied to shared memory while they multiply.
template <class L> __device__ inline void gemm_tile(const Linear<L>& on, Tokens tokens) {
  using Run = typename L::Format;
  constexpr int M = L::sixteens, N = L::tile_tokens / 8, PIECES = 4 * Run::EIGHTS;
  constexpr int PITCH = 4 * (Run::EIGHTS | 1);  // keeps neighbouring tokens in different banks
  constexpr int STEPS = (Run::RUNS + 3) / 4, THREADS = 32 * L::warps;
  __shared__ uint4 staged[2][8 * N][PITCH];
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  const uint4* x = (const uint4*)on.x + (size_t)tokens.first * (L::columns / 8);
  auto stage = [&](int step) {
#pragma unroll 2  // or every address would be kept in registers
    for (int k = 0; k < 8 * N * PIECES / THREADS; k++) {
      const int i = k * THREADS + thread_number(), token = i / PIECES, piece = i % PIECES;
      const int eight = step * PIECES + piece;
      const bool real = token < tokens.count && eight < L::columns / 8;
      copy_async(&staged[step % 2][token][piece % Run::EIGHTS * 4 + piece / Run::EIGHTS],
                 x + (real ? token * (L::columns / 8) + eight : 0), real);
    }
  };

  Tile<L, M, N> tile{on, tokens, (int)(blockIdx.y * L::warps + threadIdx.y) * Tile<L, M, N>::OUTPUTS};
  Run next[2 * M];
  tile.load(next, t);
  stage(0);
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    Run runs[2 * M];
#pragma unroll
    for (int r = 0; r < 2 * M; r++) runs[r] = next[r];
    await_copies();
    __syncthreads();
    if (step + 1 < STEPS) stage(step + 1);
    tile.load(next, 4 * (step + 1) + t);
    tile.add(runs, [&](int n, int j) { return staged[step % 2][8 * n + g][4 * j + t]; });
  }
  __syncthreads();
  // The sums pass through shared memory, so that a loop can index them. Unrolled, the epilogue
  // would be most of the kernel's code.
  float4(*sums)[THREADS] = (float4(*)[THREADS])staged;
  static_assert(sizeof staged >= N * sizeof *sums);
#pragma unroll
  for (int m = 0; m < M; m++) {
#pragma unroll
    for (int n = 0; n < N; n++) {
      const float* own = tile.sums[m][n];
      sums[n][thread_number()] = {own[0], own[1], own[2], own[3]};
    }
#pragma unroll 1
    for (int n = 0; n < N; n++) {
      const float4 own = sums[n][thread_number()];
      tile.finish(m, 8 * n + 2 * t, own.x, own.z);
      tile.finish(m, 8 * n + 2 * t + 1, own.y, own.w);
    }
  }
}

// Any number of tokens. A block takes one tile of them, or in turn all those of one expert.
template <class L> __device__ inline void gemm(const Linear<L>& on) {
  const int block = blockIdx.x;
  const int start = L::experts ? on.start_of(block) : block * L::tile_tokens;
  const int stop = L::experts ? on.start_of(block + 1) : min(start + L::tile_tokens, on.tokens);
  for (int first = start; first < stop; first += L::tile_tokens) {
    gemm_tile(on, {first, min(stop - first, (int)L::tile_tokens), L::experts ? block * L::rows : 0});
    __syncthreads();
  }
}

// The float32 formats. A warp takes one output of up to eight tokens.
template <class L> __device__ inline void gemv_float32(const Linear<L>& on) {
  constexpr int SIDES = Linear<L>::SIDES, FOURS = L::columns / 4;
  const Tokens tokens = on.template few<8>();
  const int output = blockIdx.y * L::warps + threadIdx.y;
  if (!tokens.count || output >= on.OUTPUTS) return;
  float sums[8][2] = {};
#pragma unroll 2
  for (int i = threadIdx.x; i < FOURS; i += 32)
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      const float4 w = L::Format::four(on.codes, on.scales, tokens.row + on.row_of(output, side), i);
#pragma unroll
      for (int n = 0; n < 8; n++)
        if (n < tokens.count) {
          const float4 x = ((const float4*)on.x)[(size_t)(tokens.first + n) * FOURS + i];
          sums[n][side] = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sums[n][side]))));
        }
    }
#pragma unroll
  for (int n = 0; n < 8; n++)
    if (n < tokens.count) {
      const float sum = warp_sum(sums[n][0]), partner = L::gated ? warp_sum(sums[n][1]) : 0;
      if (threadIdx.x == 0) on.finish(tokens.first + n, output, sum, partner);
    }
}

}  // namespace kiln
