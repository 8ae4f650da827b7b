// Every instruction of the kernels that is not plain CUDA C++, with all that differs on sm75.
//
// The layouts are those of the PTX manual's "Matrix fragments for mma.m16n8k16" and "ldmatrix".
// Throughout, a lane is (g, t) = (lane / 4, lane % 4), and a word holds two neighbouring halves.
// The tests' emulated GPU has a twin of this file, which must get whatever is added here.
#pragma once
#include <cuda_fp16.h>

namespace kiln {

// c += a b, on tensor cores, for a of 16 x 16 and b of 16 x 8.
// a0 is a[g][2t], a1 a[g + 8][2t], a2 a[g][2t + 8], a3 a[g + 8][2t + 8].
// b0 is b[2t][g] and b1 b[2t + 8][g]. c is c[g][2t], c[g][2t + 1], and the same of row g + 8.
__device__ inline void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                           unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
#else
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
               " {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
               " {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
#endif
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices from shared memory. Lanes 8i to 8i + 7 point at the rows of matrix i,
// and word i of each lane becomes that matrix's [2t][g] and [2t + 1][g].
__device__ inline uint4 load_transposed(const uint4* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
  return r;
}

// Starts to copy 16 bytes from global to shared memory, or zeros if they are not `real`.
__device__ inline void copy_async(uint4* to, const uint4* from, bool real = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(real ? 16 : 0)
               : "memory");
#else
  *to = real ? *from : uint4{};
#endif
}

// Waits until this thread's copies have arrived. Other threads see them after the next barrier.
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Loads what this kernel neither writes nor reads again, and leaves the first cache to the rest.
__device__ inline uint4 load_once(const uint4* from) {
  uint4 r;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(from));
  return r;
}

// Loads what another block of this launch has written, past the first cache.
__device__ inline float load_shared_result(const float* from) { return __ldcg(from); }

// bits & mask | more, in one instruction. The compiler would make two of it.
__device__ inline unsigned masked(unsigned bits, unsigned mask, unsigned more) {
  unsigned r;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(r) : "r"(bits), "r"(mask), "r"(more));
  return r;
}

// Byte i of the result is the byte of `low` (0 to 3) or `high` (4 to 7) that digit i names.
__device__ inline unsigned permute_bytes(unsigned low, unsigned high, unsigned digits) {
  return __byte_perm(low, high, digits);
}

__device__ inline unsigned pair(float low, float high) {
  const half2 both = __floats2half2_rn(low, high);
  return (const unsigned&)both;
}

__device__ inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  const half2 both = __hfma2((const half2&)a, (const half2&)b, (const half2&)c);
  return (const unsigned&)both;
}

__device__ inline unsigned scale_pair(unsigned a, half scale) {
  const half2 both = __hmul2((const half2&)a, __half2half2(scale));
  return (const unsigned&)both;
}

}  // namespace kiln
