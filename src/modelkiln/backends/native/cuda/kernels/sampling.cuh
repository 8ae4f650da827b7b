// Samples a token from a row of logits, as `runtime/engine/sampling.py` does on the host.
//
// A block of 1,024 threads makes one draw. `runtime/engine/draws.py` packs Draw and Edit.
#pragma once
#include <warp.cuh>

namespace kiln {

constexpr int SAMPLER_THREADS = 1024;

struct Draw {
  int row, edits, edit_count, mask, top_k;  // `edits` and `mask` are places in the data. -1 is no mask
  float temperature, top_p, min_p, uniform;
};

struct Edit {
  int token;
  float bias, repetition_penalty, penalty;
};

struct Drawn {
  int token;          // -1 where logits are not finite or nothing is allowed, for the host to explain
  float probability;  // before the cut-offs
};

struct Sampling {
  const void *logits, *draws, *data;
  void *scores, *drawn;
  int pitch, vocab;
};

// Combines the values of a block's threads. Each gets the result of all up to it, and `total`.
template <class T, class Combine> __device__ inline T scan(T value, T& total, Combine combine) {
  __shared__ T of_warps[32];
  auto within_warp = [&](T own) {
#pragma unroll
    for (int by = 1; by < 32; by *= 2) {
      const T before = __shfl_up_sync(ALL_LANES, own, by);
      if (threadIdx.x >= by) own = combine(before, own);
    }
    return own;
  };
  value = within_warp(value);
  __syncthreads();
  if (threadIdx.x == 31) of_warps[threadIdx.y] = value;
  __syncthreads();
  const T up_to_warp = within_warp(of_warps[threadIdx.x]);
  const T before = __shfl_sync(ALL_LANES, up_to_warp, (threadIdx.y + 31) % 32);
  total = __shfl_sync(ALL_LANES, up_to_warp, 31);
  return threadIdx.y ? combine(before, value) : value;
}

template <class T> __device__ inline T running_sum(T value, T& total) {
  return scan(value, total, [](T a, T b) { return a + b; });
}

template <class T> __device__ inline T block_max(T value) {
  scan(value, value, [](T a, T b) { return a < b ? b : a; });
  return value;
}

// Calls `act` with each of this thread's tokens.
template <class Act> __device__ inline void each_token(int vocab, Act act) {
#pragma unroll 4
  for (int token = thread_number(); token < vocab; token += SAMPLER_THREADS) act(token);
}

// The highest floor such that the weights from it up amount to `needed(the total amount)`.
//
// This is a radix selection, since floats up to 1 are ordered by their low 30 bits. Amounts are
// integers, so the order of the atomic additions changes nothing.
template <class Amount, class Needed>
__device__ inline float floor_for(const float* weights, int vocab, Amount amount_of, Needed needed) {
  __shared__ unsigned bins[SAMPLER_THREADS], found, left;
  const unsigned digit = SAMPLER_THREADS - 1 - thread_number();
  unsigned bits = 0;
#pragma unroll 1
  for (int shift = 20; shift >= 0; shift -= 10) {
    bins[digit] = 0;
    __syncthreads();
    const unsigned wanted_before = left;
    each_token(vocab, [&](int token) {
      const unsigned own = __float_as_uint(weights[token]) >> shift, amount = amount_of(weights[token]);
      if (amount && own / 1024 == bits) atomicAdd(&bins[own % 1024], amount);
    });
    __syncthreads();
    unsigned total;
    const unsigned own = bins[digit], above = running_sum(own, total) - own;
    const unsigned wanted = shift == 20 ? min(max(needed(total), 1u), total) : wanted_before;
    if (above < wanted && wanted <= above + own) found = digit, left = wanted - above;
    __syncthreads();
    bits = bits * 1024 + found;
  }
  return __uint_as_float(bits);
}

// Writes a draw's scores, and returns the highest. That is not finite if it cannot be made.
__device__ inline float score_tokens(const Sampling& on, const Draw& draw, float* scores) {
  const float infinity = __uint_as_float(0x7F800000), *logits = (const float*)on.logits + (size_t)draw.row * on.pitch;
  const unsigned* data = (const unsigned*)on.data;
  float top = -infinity;
  each_token(on.vocab, [&](int token) {
    if (!(fabsf(logits[token]) < infinity)) top = infinity;
    const bool allowed = draw.mask < 0 || data[draw.mask + token / 32] >> token % 32 & 1;
    scores[token] = allowed ? logits[token] : -infinity;
  });
  __syncthreads();
  for (int i = thread_number(); i < draw.edit_count; i += SAMPLER_THREADS) {
    const Edit edit = ((const Edit*)(data + draw.edits))[i];
    const float score = scores[edit.token] + edit.bias;
    scores[edit.token] = (score < 0 ? score * edit.repetition_penalty : score / edit.repetition_penalty) - edit.penalty;
  }
  __syncthreads();
  each_token(on.vocab, [&](int token) { top = fmaxf(top, scores[token]); });
  return block_max(top);
}

template <class> __device__ inline void sample(const Sampling& on) {
  const Draw draw = ((const Draw*)on.draws)[blockIdx.x];
  Drawn& drawn = ((Drawn*)on.drawn)[blockIdx.x];
  float* scores = (float*)on.scores + (size_t)blockIdx.x * on.vocab;
  const int vocab = on.vocab, thread = thread_number();
  const float top = score_tokens(on, draw, scores);
  const bool possible = fabsf(top) < __uint_as_float(0x7F800000);
  if (!possible || draw.temperature == 0) {
    int first = vocab;
    each_token(vocab, [&](int token) { first = scores[token] == top ? min(first, token) : first; });
    first = -block_max(-first);
    if (thread == 0) drawn = {possible ? first : -1, 1};
    return;
  }

  // From here on the scores are weights, of which the highest is 1, and those below `floor` are cut.
  each_token(vocab, [&](int token) { scores[token] = expf((scores[token] - top) / draw.temperature); });
  float floor = 0, own, mass;
  auto kept = [&](float weight) { return weight >= floor ? weight : 0.f; };
  auto add_up = [&] {
    own = 0;
    each_token(vocab, [&](int token) { own += kept(scores[token]); });
    return running_sum(own, mass) - own;
  };
  float before = add_up();
  const float whole = mass;
  if (draw.top_k > 0) {
    floor = floor_for(scores, vocab, [](float w) { return (unsigned)(w > 0); }, [&](unsigned) { return (unsigned)draw.top_k; });
    before = add_up();
  }
  if (draw.top_p < 1) {
    const float unit = 2147483648.f / mass;
    floor = floor_for(
        scores, vocab, [&](float w) { return (unsigned)(kept(w) * unit + 0.5f); },
        [&](unsigned total) { return (unsigned)(draw.top_p * total); });
  }
  if (draw.top_p < 1 || draw.min_p > 0) {
    floor = fmaxf(floor, draw.min_p);
    before = add_up();
  }

  // The token is the last with any weight that starts at or below the goal.
  const float goal = draw.uniform * mass;
  if (block_max(own > 0 && before <= goal ? thread : -1) != thread) return;
  int last = -1;
  each_token(vocab, [&](int token) {
    if (kept(scores[token]) > 0 && before <= goal) last = token;
    before += kept(scores[token]);
  });
  drawn = {last, scores[last] / whole};
}

}  // namespace kiln
