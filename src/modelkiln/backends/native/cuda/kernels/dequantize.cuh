// The stored formats of a matrix L, as one lane reads them: a run of neighbouring weights of a row.
//
// `unpack(j, pairs)` gives weights 8j to 8j + 7 of the run. No format needs repacking, because a
// dot product does not care in which order its columns come.
#pragma once
#include <primitives.cuh>

namespace kiln {

// With a code n in its low bits, a half is 1024 + n. Converting integers would take far longer.
constexpr unsigned PAIR_OF_1024 = 0x64006400;

// Four words of codes. Unless a format says otherwise, they have a scale, and rows have none.
struct Packed {
  uint4 words;
  half scale;

  __device__ unsigned word(int i) const {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
  }
  __device__ void load_in_order(const void* codes, const void* scales, size_t run) {
    words = load_once((const uint4*)codes + run);
    scale = ((const half*)scales)[run];
  }
  __device__ static float row_scale(const void*, int) { return 1; }
};

// q4f16_1
template <class L> struct Int4 : Packed {
  static constexpr int EIGHTS = 4, RUNS = (L::columns + 31) / 32;

  __device__ void load(const void* codes, const void* scales, int row, int run) {
    load_in_order(codes, scales, (size_t)row * RUNS + run);
  }
  __device__ void unpack(int j, unsigned (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // Byte i goes to both halves. The second keeps its high nibble, which is 16 times its code.
      const unsigned bits = masked(permute_bytes(word(j), 0, 0x4040 + 0x101 * i), 0x00F0000F, PAIR_OF_1024);
      pairs[i] = scale_pair(fma_pairs(bits, pair(1, 1.f / 16), pair(-1024 - 7, -64 - 7)), scale);
    }
  }
};

// q4f16_0, which is q4f16_1 transposed.
template <class L> struct Int4Transposed : Int4<L> {
  __device__ void load(const void* codes, const void* scales, int row, int run) {
    const unsigned* first = (const unsigned*)codes + (size_t)run * 4 * L::rows + row;
    this->words = {first[0], first[L::rows], first[2 * L::rows], first[3 * L::rows]};
    this->scale = ((const half*)scales)[(size_t)run * L::rows + row];
  }
};

// q4f16_ft, in which four rows take turns, and each has one scale.
template <class L> struct Int4Interleaved : Packed {
  static constexpr int EIGHTS = 4, RUNS = L::columns / 32;

  __device__ void load(const void* codes, const void*, int row, int run) {
    words = load_once((const uint4*)codes + (size_t)(row / 4) * RUNS * 4 + run / 2 * 8 + row % 4 * 2 + run % 2);
  }
  __device__ void unpack(int j, unsigned (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const unsigned bits = masked(word(i) >> j / 2 * 8, j % 2 ? 0x00F000F0 : 0x000F000F, PAIR_OF_1024);
      const float unit = j % 2 ? 1.f / 16 : 1, zero = -1024 * unit - 8;
      pairs[i] = fma_pairs(bits, pair(unit, unit), pair(zero, zero));
    }
  }
  __device__ static float row_scale(const void* scales, int row) { return ((const half*)scales)[row]; }
};

// q3f16_1, with ten codes in a word.
template <class L> struct Int3 : Packed {
  static constexpr int EIGHTS = 5, RUNS = (L::columns + 39) / 40;

  __device__ void load(const void* codes, const void* scales, int row, int run) {
    load_in_order(codes, scales, (size_t)row * RUNS + run);
  }
  __device__ void unpack(int j, unsigned (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // Both codes go to both halves. The second keeps the high one, 8 times over.
      const unsigned both = word((8 * j + 2 * i) / 10) >> (8 * j + 2 * i) % 10 * 3;
      const unsigned bits = masked(permute_bytes(both, 0, 0x4040), 0x00380007, PAIR_OF_1024);
      pairs[i] = scale_pair(fma_pairs(bits, pair(1, 1.f / 8), pair(-1024 - 3, -128 - 3)), scale);
    }
  }
};

// q4f16_mix, in which 16 rows take turns at each word. `weights/formats.py` describes its planes.
template <int BITS> struct Tiled {
  static constexpr int LOW = BITS == 3 ? 2 : BITS == 8 ? 8 : 4, HIGH = BITS - LOW;

  template <class L> struct Of {
    static constexpr int EIGHTS = 4, RUNS = L::columns / 32;
    unsigned words[BITS];
    half scale;

    __device__ void load(const void* codes, const void* scales, int row, int run) {
      const size_t first = ((size_t)(row / 16) * RUNS + run) * 16;
#pragma unroll
      for (int i = 0; i < BITS; i++) words[i] = ((const unsigned*)codes)[first * BITS + row % 16 + 16 * i];
      scale = ((const half*)scales)[first / 32 * 16 + row % 16];  // two runs share it
    }
    // The codes of weights 4v to 4v + 3, a byte each.
    __device__ unsigned four(int v) const {
      const unsigned low = words[v % LOW] >> v / LOW * LOW & 0x01010101u * ((1 << LOW) - 1);
      if constexpr (HIGH == 0) return low;
      else return masked(words[LOW + v % HIGH] >> v / HIGH * HIGH << LOW, 0x01010101u * ((1 << HIGH) - 1) << LOW, low);
    }
    __device__ void unpack(int j, unsigned (&pairs)[4]) const {
      constexpr float zero = -1024 - ((1 << (BITS - 1)) - 1);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const unsigned bits = permute_bytes(four(2 * j + i / 2), PAIR_OF_1024, i % 2 ? 0x5352 : 0x5150);
        pairs[i] = scale_pair(fma_pairs(bits, pair(1, 1), pair(zero, zero)), scale);
      }
    }
    __device__ static float row_scale(const void*, int) { return 1; }
  };
};

// q0f16
template <class L> struct Float16 {
  static constexpr int EIGHTS = 2, RUNS = (L::columns + 15) / 16;
  uint4 eights[EIGHTS];

  __device__ void load(const void* weights, const void*, int row, int run) {
    const uint4* first = (const uint4*)weights + (size_t)row * (L::columns / 8);
#pragma unroll
    for (int j = 0; j < EIGHTS; j++) eights[j] = first[min(run * EIGHTS + j, L::columns / 8 - 1)];
  }
  __device__ void unpack(int j, unsigned (&pairs)[4]) const {
    pairs[0] = eights[j].x, pairs[1] = eights[j].y, pairs[2] = eights[j].z, pairs[3] = eights[j].w;
  }
  __device__ static float row_scale(const void*, int) { return 1; }
};

// The float32 formats use no tensor cores. `four(i)` is a row's weights 4i to 4i + 3.

// q4f32_1
template <class L> struct Int4Float32 {
  __device__ static float4 four(const void* codes, const void* scales, int row, int i) {
    const size_t runs = (size_t)row * ((L::columns + 31) / 32);
    const int bits = ((const unsigned short*)codes)[runs * 8 + i];
    const float scale = ((const float*)scales)[runs + i / 8];
    auto weight = [&](int n) { return ((bits >> 4 * n & 15) - 7) * scale; };
    return {weight(0), weight(1), weight(2), weight(3)};
  }
};

// q0f32
template <class L> struct Float32 {
  __device__ static float4 four(const void* weights, const void*, int row, int i) {
    return ((const float4*)weights)[(size_t)row * (L::columns / 4) + i];
  }
};

}  // namespace kiln
