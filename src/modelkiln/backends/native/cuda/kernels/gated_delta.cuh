// The gated delta rule, by the chunked form that `cpu/gated_delta.py` gives, all in float32.
//
// The columns of a head's matrix S do not meet. So a block keeps 32 of them in shared memory, one
// for each lane, and takes them through a sequence's tokens. S is stored by rows.
#pragma once
#include <recurrent.cuh>

namespace kiln {

struct GatedDelta {
  Step step;
  const void *taps, *rates, *shifts, *gate, *gains;
  void *mixed, *out;
};

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// A block's shared memory. Each token has two rows: its query's, and then its key's.
template <class A> struct DeltaRoom {
  float state[A::key_dim][32];
  float rows[2 * A::chunk][A::key_dim + 1];  // the padding spreads a column over the banks
  float grams[2 * A::chunk][A::chunk];       // each row by each earlier key, with the decay between
  float products[2 * A::chunk][32];          // each row by S
  float values[A::chunk][32];                // v, and then u
  float betas[A::chunk], log_decays[A::chunk];
};

template <class A> struct DeltaBlock {
  using T = typename A::Value;
  static constexpr int THREADS = 32 * A::warps;
  const GatedDelta& on;
  const Sequence<A>& own;
  DeltaRoom<A>& room;
  const int lane, warp, head, column;

  __device__ float convolved(int position, int channel) const {
    float total = 0;
#pragma unroll
    for (int tap = 0; tap < A::taps; tap++) {
      const float weight = (float)((const T*)on.taps)[channel * A::taps + tap];
      total = fmaf(own.input(position - A::taps + 1 + tap, channel), weight, total);
    }
    return total * sigmoid(total);
  }

  // Fills `rows`, `values` and the gates for C tokens.
  template <int C> __device__ void read(int at) const {
    const int key_head = head / (A::heads / A::key_heads);
#pragma unroll 1
    for (int r = warp; r < 2 * C; r += A::warps) {
      const int first = (r % 2 * A::key_heads + key_head) * A::key_dim;
      float squares = 0;
      for (int i = lane; i < A::key_dim; i += 32) {
        const float value = room.rows[r][i] = convolved(at + r / 2, first + i);
        squares = fmaf(value, value, squares);
      }
      const float factor = rsqrtf((warp_sum(squares) + A::key_epsilon) * (r % 2 ? 1 : A::key_dim));
      for (int i = lane; i < A::key_dim; i += 32) room.rows[r][i] *= factor;
    }
    const int channel = 2 * A::key_heads * A::key_dim + head * A::value_dim + min(column, A::value_dim - 1);
#pragma unroll 1
    for (int t = warp; t < C; t += A::warps) room.values[t][lane] = convolved(at + t, channel);
    if (warp != A::warps - 1) return;
    const int token = at + min(lane, C - 1);
    const float x = own.input(token, A::channels + head) + ((const float*)on.shifts)[head];
    const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    float so_far = fmaxf(-expf(((const float*)on.rates)[head]) * softplus, -70.f);  // past it, nothing is left
#pragma unroll
    for (int back = 1; back < C; back *= 2) {
      const float earlier = __shfl_up_sync(ALL_LANES, so_far, back);
      if (lane >= back) so_far += earlier;
    }
    if (lane < C) room.log_decays[lane] = so_far, room.betas[lane] = sigmoid(own.input(token, A::channels + A::heads + head));
  }

  // Fills `grams` and `products`.
  template <int C> __device__ void multiply() const {
#pragma unroll 1
    for (int n = thread_number(); n < 2 * C * C; n += THREADS) {
      const int r = n / C, s = n % C;
      if (s > r / 2) continue;
      float total = 0;
#pragma unroll 8
      for (int i = 0; i < A::key_dim; i++) total = fmaf(room.rows[r][i], room.rows[2 * s + 1][i], total);
      room.grams[r][s] = total * expf(room.log_decays[r / 2] - room.log_decays[s]);
    }
    constexpr int OWN = (2 * C + A::warps - 1) / A::warps;
    const int first = (A::warps - 1 - warp) * OWN;  // for one token, the first warp has the grams
    if (first >= 2 * C) return;
    float totals[OWN] = {};
#pragma unroll 4
    for (int i = 0; i < A::key_dim; i++)
#pragma unroll
      for (int n = 0; n < OWN; n++) totals[n] = fmaf(room.rows[first + n][i], room.state[i][lane], totals[n]);
#pragma unroll
    for (int n = 0; n < OWN; n++) room.products[first + n][lane] = totals[n] * expf(room.log_decays[(first + n) / 2]);
  }

  // Finds each u in turn, which every warp does for itself. Then they share out the outputs and S.
  template <int C> __device__ void update(int at) const {
    float u[C];
#pragma unroll
    for (int t = 0; t < C; t++) {
      float known = room.products[2 * t + 1][lane];
#pragma unroll
      for (int s = 0; s < t; s++) known = fmaf(room.grams[2 * t + 1][s], u[s], known);
      u[t] = (room.values[t][lane] - known) * room.betas[t];
      if (t % A::warps != warp || at < own.start || column >= A::value_dim) continue;
      float out = room.products[2 * t][lane];
#pragma unroll
      for (int s = 0; s <= t; s++) out = fmaf(room.grams[2 * t][s], u[s], out);
      ((float*)on.mixed)[own.token(at + t) * A::width + head * A::value_dim + column] = out;
    }
#pragma unroll
    for (int t = 0; t < C; t++) u[t] *= expf(room.log_decays[C - 1] - room.log_decays[t]);
    const float decay = expf(room.log_decays[C - 1]);
#pragma unroll 2
    for (int i = warp; i < A::key_dim; i += A::warps) {
      float total = room.state[i][lane] * decay;
#pragma unroll
      for (int t = 0; t < C; t++) total = fmaf(room.rows[2 * t + 1][i], u[t], total);
      room.state[i][lane] = total;
    }
  }

  template <int C> __device__ void take(int at) const {
    read<C>(at);
    __syncthreads();
    multiply<C>();
    __syncthreads();
    update<C>(at);
    __syncthreads();
  }
};

template <class A> __device__ inline void gated_delta(const GatedDelta& on) {
  __shared__ DeltaRoom<A> room;
  const Sequence<A> own(on.step);
  const int lane = threadIdx.x, warp = threadIdx.y, head = blockIdx.y, column = 32 * blockIdx.z + lane;
  const DeltaBlock<A> block{on, own, room, lane, warp, head, column};
  float* stored = (float*)own.state + head * A::key_dim * A::value_dim + column;
  const bool is_real = column < A::value_dim;
  for (int i = warp; i < A::key_dim; i += A::warps)
    room.state[i][lane] = is_real && own.settled ? stored[i * A::value_dim] : 0.f;
#pragma unroll 1
  for (int at = own.settled; at < own.stop;) {
    if (at >= own.start && at + A::chunk <= own.settles) {
      block.template take<A::chunk>(at);
      at += A::chunk;
    } else {
      block.template take<1>(at++);
    }
    if (at == own.settles && is_real)
      for (int i = warp; i < A::key_dim; i += A::warps) stored[i * A::value_dim] = room.state[i][lane];
  }
}

// The RMS norm of each head's output, times its gate. A warp has one head of one token.
template <class A> __device__ inline void gated_norm(const GatedDelta& on) {
  using T = typename A::Value;
  const int head = blockIdx.y * A::warps + threadIdx.y;
  if (head >= A::heads) return;
  const size_t first = (size_t)blockIdx.x * A::width + head * A::value_dim;
  const float* mixed = (const float*)on.mixed + first;
  float squares = 0;
  for (int i = threadIdx.x; i < A::value_dim; i += 32) squares = fmaf(mixed[i], mixed[i], squares);
  const float spread = rsqrtf(warp_sum(squares) / A::value_dim + A::epsilon);
  for (int i = threadIdx.x; i < A::value_dim; i += 32) {
    const float gate = (float)((const T*)on.gate)[first + i];
    ((T*)on.out)[first + i] = (T)(mixed[i] * spread * (float)((const T*)on.gains)[i] * gate * sigmoid(gate));
  }
}

}  // namespace kiln
