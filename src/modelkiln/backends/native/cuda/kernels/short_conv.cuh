// The gated short convolution, C * conv(B * x). A thread has one channel of some tokens.
#pragma once
#include <recurrent.cuh>

namespace kiln {

struct ShortConv {
  Step step;
  const void *taps, *bias;
  void* out;
};

template <class A> __device__ inline void short_conv(const ShortConv& on) {
  using T = typename A::Value;
  const Sequence<A> own(on.step);
  const int channel = blockIdx.y * 32 * A::warps + thread_number();
  if (channel >= A::width) return;
  for (int at = own.start + blockIdx.z; at < own.stop; at += on.step.slices) {
    float total = A::has_bias ? (float)((const T*)on.bias)[channel] : 0.f;
#pragma unroll
    for (int tap = 0; tap < A::taps; tap++) {
      const int past = at - A::taps + 1 + tap;
      const float product = own.input(past, channel) * own.input(past, 2 * A::width + channel);
      total = fmaf(product, (float)((const T*)on.taps)[channel * A::taps + tap], total);
    }
    ((T*)on.out)[own.token(at) * A::width + channel] = (T)(total * own.input(at, A::width + channel));
  }
}

}  // namespace kiln
