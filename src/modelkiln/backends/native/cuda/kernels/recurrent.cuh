// What the recurrent layers share: a sequence's span, and its ring of inputs.
// `ops/recurrent.py` describes the state, and A has the constants of `cuda/recurrent.py`.
#pragma once
#include <warp.cuh>

namespace kiln {

// The arguments with which every recurrent kernel begins. Only the delta rule has the two gates.
struct Step {
  const void *channels, *decay, *beta, *spans, *offset;
  int slices;  // the blocks along z, which share out a sequence's tokens in some kernels
};

// The sequence that is the block's first index. Its fields are those of the engine's `Span`.
template <class A> struct Sequence {
  using T = typename A::Value;
  static constexpr int GATES = (A::inputs - A::channels) / 2;
  const Step& step;
  char* state;
  int row, start, stop, settled, settles;

  __device__ Sequence(const Step& step) : step(step) {
    const long long* span = (const long long*)step.spans + 6 * blockIdx.x;
    state = (char*)(span[0] + *(const long long*)step.offset);
    row = span[1], start = span[2], stop = span[3], settled = span[4], settles = span[5];
  }

  // A position's row in the step's tensors.
  __device__ size_t token(int position) const { return row + position - start; }

  __device__ T* in_ring(int position, int column) const {
    return (T*)(state + A::matrix_bytes) + position % A::ring_rows * A::inputs + column;
  }

  __device__ const T* in_step(int position, int column) const {
    if (column < A::channels) return (const T*)step.channels + token(position) * A::channels + column;
    const bool is_decay = column < A::channels + GATES;
    return (const T*)(is_decay ? step.decay : step.beta) + token(position) * GATES + column - A::channels -
           (is_decay ? 0 : GATES);
  }

  // A token's input, of this step or of an earlier one. Before the first token are zeros.
  __device__ float input(int position, int column) const {
    if (position < 0) return 0;
    return (float)*(position < start ? in_ring(position, column) : in_step(position, column));
  }
};

// Copies each sequence's last inputs into its ring, once nothing reads the ring any more.
template <class A> __device__ inline void remember(const Step& step) {
  const Sequence<A> own(step);
  const int column = blockIdx.y * 32 * A::warps + thread_number();
  if (column >= A::inputs) return;
  for (int at = max(own.start, own.stop - A::ring_rows) + blockIdx.z; at < own.stop; at += step.slices)
    *own.in_ring(at, column) = *own.in_step(at, column);
}

}  // namespace kiln
