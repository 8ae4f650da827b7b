// Attention over TVM's KV cache, or over an encoder's packed sequences.
// A has the constants of `cuda/attention.py`.
//
// Each kernel gives the mean of the values, and the base 2 logarithm of their weight. A block takes
// the queries of one key head, and its rows are tokens by the query heads that share those keys.
#pragma once
#include <warp.cuh>

namespace kiln {

constexpr float NO_SCORE = -1e30f, LOG2_E = 1.44269504f;
constexpr float HIDDEN = 2 * NO_SCORE;  // weighs nothing, even where no other key is seen
constexpr int PAGE = 16;

// Keys of an entry, from the first to one past the last.
struct Span {
  int first, stop;
};

// A kernel's arguments, as `ops/attention.py` describes them. Those that it lacks are null.
template <class A> struct Attention {
  const void *queries, *query_starts, *keys, *values;
  const void *page_starts, *table, *last_lengths, *offsets, *positions;
  void *out, *log_weights, *partial;
  int entries, tiles, slices;
  float scale;

  __device__ bool is_image() const { return A::image_factor && scale * scale > A::image_factor; }

  __device__ float score(float product) const {
    const float scaled = product * (is_image() ? fabsf(scale) / (float)A::image_factor : fabsf(scale));
    return (A::cap ? A::cap - 2 * A::cap / (expf(2 * scaled / A::cap) + 1) : scaled) * LOG2_E;
  }
};

__device__ inline int int_at(const void* numbers, int i) { return ((const int*)numbers)[i]; }

// A block's tile of R rows, which belong to one entry. Rows past the last repeat it.
template <class A, int R> struct Queries {
  using T = typename A::Value;
  static constexpr int GROUP = A::heads / A::kv_heads;
  static constexpr int FUSED = A::heads + 2 * A::kv_heads;  // the heads of a packed token
  const Attention<A>& on;
  int kv_head, entry = 0, token = 0, first = 0, count = 0, page = 0, length = 0;

  // The last tiles see the most keys, so they start first. A spare block gets no rows.
  __device__ Queries(const Attention<A>& on, int kv_head) : on(on), kv_head(kv_head) {
    int tile = on.tiles - 1 - blockIdx.x, rows = GROUP;
    if (A::one_token_each) {
      constexpr int TILES = (GROUP + R - 1) / R;
      token = entry = tile / TILES, tile %= TILES;
    } else {
      for (;; entry++) {
        if (entry == on.entries) return;
        token = int_at(on.query_starts, entry);
        rows = (int_at(on.query_starts, entry + 1) - token) * GROUP;
        if (tile * R < rows) break;
        tile -= (rows + R - 1) / R;
      }
    }
    first = tile * R, count = min(rows - first, R), length = rows / GROUP;
    if (A::paged) {
      page = int_at(on.page_starts, entry);
      const int pages = int_at(on.page_starts, entry + 1) - page;
      length = pages ? (pages - 1) * PAGE + int_at(on.last_lengths, entry) : 0;
    }
  }

  // A row's place among all tokens and heads.
  __device__ size_t place(int row) const {
    row = first + min(row, count - 1);
    return (size_t)(token + row / GROUP) * A::heads + kv_head * GROUP + row % GROUP;
  }

  // The place of a row's query. Packed ones have keys and values between them.
  __device__ size_t query_place(int row) const {
    return A::packed ? place(row) / A::heads * FUSED + place(row) % A::heads : place(row);
  }

  __device__ Span seen(int row) const {
    int own = (first + min(row, count - 1)) / GROUP;
    if (A::paged) own = int_at(on.positions, token + own) - int_at(on.offsets, entry);
    const bool both_ways = A::bidirectional || (!A::paged && on.is_image());
    const int stop = both_ways ? length : max(min(own + 1, length), 0);
    return {A::window && on.scale < 0 ? min(max(own + 1 - A::window, 0), stop) : 0, stop};
  }

  // What any row sees. An entry may have the queries of several sequences, in any order.
  __device__ Span seen_by_any() const {
    const Span a = seen(threadIdx.x), b = seen(threadIdx.x + 32);
    return {all_reduce(min(a.first, b.first), [](int x, int y) { return min(x, y); }),
            all_reduce(max(a.stop, b.stop), [](int x, int y) { return max(x, y); })};
  }

  __device__ const T* key(int n) const {
    if (A::packed) return (const T*)on.keys + ((size_t)(token + n) * FUSED + A::heads + kv_head) * A::width;
    if (!A::paged) return (const T*)on.keys + ((size_t)(token + n) * A::kv_heads + kv_head) * A::width;
    const size_t stored = int_at(on.table, page + n / PAGE);
    return (const T*)on.keys + ((stored * 2 * A::kv_heads + kv_head) * PAGE + n % PAGE) * A::width;
  }
  __device__ const T* value(int n) const {
    if (A::paged) return key(n) + A::kv_heads * PAGE * A::width;
    if (A::packed) return key(n) + A::kv_heads * A::width;
    return (const T*)on.values + (key(n) - (const T*)on.keys);
  }

  __device__ void store(int row, int column, float mean, float log_weight) const {
    ((T*)on.out)[place(row) * A::width + column] = (T)mean;
    if (!A::packed && column == 0) ((float*)on.log_weights)[place(row)] = log_weight;
  }
};

struct Merged {
  float mean, log_weight;
};

// Merges partial softmax sums. One that has seen no key changes no bit of the others' result.
template <class Top, class Mass, class Sum>
__device__ inline Merged merge(int count, Top top_of, Mass mass_of, Sum sum_of) {
  float top = NO_SCORE, mass = 0, sum = 0;
  for (int n = 0; n < count; n++) top = fmaxf(top, top_of(n));
  for (int n = 0; n < count; n++) {
    const float share = exp2f(top_of(n) - top);
    mass = fmaf(share, mass_of(n), mass), sum = fmaf(share, sum_of(n), sum);
  }
  return mass == 0 ? Merged{0, NO_SCORE} : Merged{sum / mass, top + log2f(mass)};
}

// The online softmax of a warp's 16 rows, on tensor cores. Lane (g, t) has rows g and g + 8.
//
// A piece is eight columns. A block mixes at most 16 pieces of the values, or the sums would not
// stay in registers, so a wider head has several blocks.
template <class A> struct Softmax {
  static constexpr int PIECES = A::width / 8, QUARTETS = (PIECES + 3) / 4;
  static constexpr int MIXED = PIECES > 8 ? 16 : 8;
  uint4 queries[2][QUARTETS];
  Span seen[2];
  float mixed[MIXED][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, mass[2] = {};

  template <int R> __device__ Softmax(const Queries<A, R>& tile, int first_row) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int row = first_row + 8 * r + threadIdx.x / 4;
      const uint4* query = (const uint4*)tile.on.queries + tile.query_place(row) * PIECES;
      seen[r] = tile.seen(row);
#pragma unroll
      for (int c = 0; c < QUARTETS; c++) {
        const int piece = 4 * c + threadIdx.x % 4;
        queries[r][c] = piece < PIECES ? query[piece] : uint4{};
      }
    }
  }

  // Gives the weights of 8 N keys from `at` on. key(n, c) is piece 4c + t of key 8n + g of them.
  template <int N, class Key>
  __device__ void weigh(float (&weights)[N][4], const Attention<A>& on, int at, Key key) {
#pragma unroll
    for (int c = 0; c < QUARTETS; c++)
#pragma unroll
      for (int n = 0; n < N; n++) {
        const uint4 k = key(n, c), low = queries[0][c], high = queries[1][c];
        mma(weights[n], low.x, high.x, low.y, high.y, k.x, k.y);
        mma(weights[n], low.z, high.z, low.w, high.w, k.z, k.w);
      }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float most = top[r];
#pragma unroll
      for (int i = 0; i < 2 * N; i++) {
        const int n = at + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        float& own = weights[i / 2][2 * r + i % 2];
        own = seen[r].first <= n && n < seen[r].stop ? on.score(own) : HIDDEN;
        most = fmaxf(most, own);
      }
      most = all_reduce<4>(most, [](float a, float b) { return fmaxf(a, b); });
      const float kept = exp2f(top[r] - most);
      float added = 0;
#pragma unroll
      for (int i = 0; i < 2 * N; i++) {
        float& own = weights[i / 2][2 * r + i % 2];
        added += own = exp2f(own - most);
      }
      top[r] = most, mass[r] = fmaf(mass[r], kept, added);
#pragma unroll
      for (int i = 0; i < 2 * MIXED; i++) mixed[i / 2][2 * r + i % 2] *= kept;
    }
  }

  // Adds the values of 16 keys, whose weights are `low` and `high`, to the nth eight sums.
  __device__ void mix(int n, const float (&low)[4], const float (&high)[4], unsigned b0, unsigned b1) {
    mma(mixed[n], pair(low[0], low[1]), pair(low[2], low[3]), pair(high[0], high[1]), pair(high[2], high[3]), b0, b1);
  }
};

// Flash attention for many queries. Each warp has 16 rows, and they share tiles of keys and values,
// which are copied to shared memory while the other of the two is multiplied.
template <class A> __device__ inline void prefill(const Attention<A>& on) {
  using Sums = Softmax<A>;
  constexpr int KEYS = A::width > 64 ? 32 : 64, PITCH = (Sums::PIECES + 7) / 8 * 8, THREADS = 32 * A::warps;
  __shared__ uint4 keys[KEYS][PITCH], values[KEYS][Sums::MIXED];
  const int lane = threadIdx.x, g = lane / 4, t = lane % 4, first_piece = blockIdx.y % A::parts * Sums::MIXED;
  const Queries<A, 16 * A::warps> tile(on, blockIdx.y / A::parts);
  if (!tile.count) return;
  const Span span = tile.seen_by_any();
  // Moves pieces about within a row, so that neither way of reading them meets a bank twice.
  auto swizzled = [](int key, int piece) { return piece ^ (key % 2 * 4 + key / 2 % 4); };
  auto stage = [&](auto& room, int at, int first, auto row_of) {
    constexpr int COLUMNS = sizeof room[0] / sizeof(uint4);
#pragma unroll 2  // or every address would be kept in registers
    for (int k = 0; k < KEYS * COLUMNS / THREADS; k++) {
      const int i = k * THREADS + thread_number(), key = i / COLUMNS, piece = i % COLUMNS;
      const uint4* row = (const uint4*)row_of(min(at + key, span.stop - 1));
      copy_async(&room[key][swizzled(key, piece)], row + min(first + piece, Sums::PIECES - 1));
    }
  };
  auto stage_keys = [&](int at) {
    if (at < span.stop) stage(keys, at, 0, [&](int n) { return tile.key(n); });
  };

  Sums sums(tile, 16 * threadIdx.y);
  stage_keys(span.first);
#pragma unroll 1
  for (int at = span.first; at < span.stop; at += KEYS) {
    await_copies();
    __syncthreads();
    stage(values, at, first_piece, [&](int n) { return tile.value(n); });
    float weights[KEYS / 8][4] = {};
    sums.weigh(weights, on, at, [&](int n, int c) { return keys[8 * n + g][swizzled(g, 4 * c + t)]; });
    await_copies();
    __syncthreads();
    stage_keys(at + KEYS);
#pragma unroll
    for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
      for (int n = 0; n < Sums::MIXED; n += 2) {
        const uint4 v = load_transposed(&values[16 * k + lane % 16][swizzled(lane, n + lane / 16)]);
        sums.mix(n, weights[2 * k], weights[2 * k + 1], v.x, v.y);
        sums.mix(n + 1, weights[2 * k], weights[2 * k + 1], v.z, v.w);
      }
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float mass = warp_sum<4>(sums.mass[r]), share = mass == 0 ? 0 : 1 / mass;
    const int row = 16 * threadIdx.y + 8 * r + g;
    if (row >= tile.count) continue;
    unsigned* out = (unsigned*)on.out + tile.place(row) * (A::width / 2) + 4 * first_piece + t;
#pragma unroll
    for (int n = 0; n < Sums::MIXED; n++)
      if (first_piece + n < Sums::PIECES)
        out[4 * n] = pair(sums.mixed[n][2 * r] * share, sums.mixed[n][2 * r + 1] * share);
    if (!A::packed && t == 0 && first_piece == 0)
      ((float*)on.log_weights)[tile.place(row)] = mass == 0 ? NO_SCORE : sums.top[r] + log2f(mass);
  }
}

// Whether all the other slices of this block's tile have stored their results.
template <class A> __device__ inline bool is_last_of(int slices) {
  static unsigned arrived[A::most_sliced_tiles][A::kv_heads * A::parts];  // each ends at 0 again
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (thread_number() == 0) last = atomicInc(&arrived[blockIdx.x][blockIdx.y], slices - 1) == slices - 1;
  __syncthreads();
  __threadfence();
  return last;
}

// Attention for a few queries, as in Flash-Decoding. The warps of `on.slices` blocks take the pages
// in turn, straight from global memory, and the block that ends last merges the slices.
//
// A page's number alone decides which warp takes it. So a query's result does not depend on the
// tokens after it, and a draft is verified with the arithmetic of decoding it.
template <class A> __device__ inline void decode(const Attention<A>& on) {
  using Sums = Softmax<A>;
  constexpr int COLUMNS = 8 * Sums::MIXED;
  __shared__ float mixed[A::warps][16][COLUMNS + 1], tops[A::warps][16], masses[A::warps][16];
  const int g = threadIdx.x / 4, t = threadIdx.x % 4, warp = threadIdx.y, slice = blockIdx.z;
  const int part = blockIdx.y % A::parts, first_piece = part * Sums::MIXED;
  const Queries<A, 16> tile(on, blockIdx.y / A::parts);
  if (!tile.count) return;
  const Span span = tile.seen_by_any();
  const int round = on.slices * A::warps * PAGE;
  const int slices = min(max(span.stop - 1, 0) / (A::warps * PAGE) + 1, on.slices);
  if (slice >= slices) return;

  Sums sums(tile, 0);
#pragma unroll 1
  for (int at = span.first / round * round + (slice * A::warps + warp) * PAGE; at < span.stop; at += round) {
    if (at + PAGE <= span.first) continue;
    const uint4 *keys = (const uint4*)tile.key(at), *values = (const uint4*)tile.value(at);
    // A page's unused rows may hold anything, so the last one that is seen stands for them.
    auto load = [&](const uint4* page, int key, int piece) {
      return load_once(page + min(key, span.stop - 1 - at) * Sums::PIECES + min(piece, Sums::PIECES - 1));
    };
    uint4 v[Sums::MIXED / 8][4];
#pragma unroll
    for (int i = 0; i < Sums::MIXED / 2; i++)
      v[i / 4][i % 4] = load(values, i % 4 / 2 * 8 + 2 * t + i % 2, first_piece + i / 4 * 8 + g);
    float weights[2][4] = {};
    sums.weigh(weights, on, at, [&](int n, int c) { return load(keys, 8 * n + g, 4 * c + t); });
    // The nth eight sums are column n % 8 of each of eight pieces, so values need no transposing.
#pragma unroll
    for (int n = 0; n < Sums::MIXED; n++) {
      auto word = [&](int key) { return ((const unsigned*)&v[n / 8][key])[n % 8 / 2]; };
      const unsigned halves = n % 2 ? 0x7632 : 0x5410;
      sums.mix(n, weights[0], weights[1], permute_bytes(word(0), word(1), halves), permute_bytes(word(2), word(3), halves));
    }
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float mass = warp_sum<4>(sums.mass[r]);
    if (t == 0) tops[warp][8 * r + g] = sums.top[r], masses[warp][8 * r + g] = mass;
#pragma unroll
    for (int i = 0; i < 2 * Sums::MIXED; i++)
      mixed[warp][8 * r + g][i / 16 * 64 + (2 * t + i % 2) * 8 + i / 2 % 8] = sums.mixed[i / 2][2 * r + i % 2];
  }
  __syncthreads();

  // A slice's result for a row is its columns, and then its log weight.
  auto partial = [&](int row, int of) {
    return (float*)on.partial + ((tile.place(row) * A::parts + part) * on.slices + of) * (COLUMNS + 1);
  };
  auto each_result = [&](auto act) {
#pragma unroll 1
    for (int i = thread_number(); i < tile.count * COLUMNS; i += 32 * A::warps)
      if (8 * first_piece + i % COLUMNS < A::width) act(i / COLUMNS, i % COLUMNS);
  };
  each_result([&](int row, int column) {
    const Merged own = merge(
        A::warps, [&](int w) { return tops[w][row]; }, [&](int w) { return masses[w][row]; },
        [&](int w) { return mixed[w][row][column]; });
    if (slices == 1) return tile.store(row, 8 * first_piece + column, own.mean, own.log_weight);
    partial(row, slice)[column] = own.mean;
    if (column == 0) partial(row, slice)[COLUMNS] = own.log_weight;
  });
  if (slices == 1 || !is_last_of<A>(slices)) return;
  each_result([&](int row, int column) {
    const Merged all = merge(
        slices, [&](int s) { return load_shared_result(partial(row, s) + COLUMNS); }, [](int) { return 1.f; },
        [&](int s) { return load_shared_result(partial(row, s) + column); });
    tile.store(row, 8 * first_piece + column, all.mean, all.log_weight);
  });
}

// Attention without tensor cores, for float32 and the widest heads. A block has one row, and its
// warps take the keys in turn.
template <class A> __device__ inline void scalar(const Attention<A>& on) {
  constexpr int OWN = (A::width + 31) / 32;
  __shared__ float mixed[A::warps][32 * OWN], tops[A::warps], masses[A::warps];
  const int lane = threadIdx.x, warp = threadIdx.y;
  const Queries<A, 1> tile(on, blockIdx.y);
  if (!tile.count) return;
  const Span span = tile.seen(0);
  auto load = [&](const typename A::Value* row, int i) {
    return 32 * i + lane < A::width ? (float)row[32 * i + lane] : 0.f;
  };
  float query[OWN], sums[OWN] = {}, top = NO_SCORE, mass = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) query[i] = load((const typename A::Value*)on.queries + tile.query_place(0) * A::width, i);
#pragma unroll 2
  for (int n = span.first + (warp + A::warps - span.first % A::warps) % A::warps; n < span.stop; n += A::warps) {
    float product = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) product = fmaf(query[i], load(tile.key(n), i), product);
    const float score = on.score(warp_sum(product)), most = fmaxf(top, score);
    const float kept = exp2f(top - most), weight = exp2f(score - most);
    top = most, mass = fmaf(mass, kept, weight);
#pragma unroll
    for (int i = 0; i < OWN; i++) sums[i] = fmaf(sums[i], kept, weight * load(tile.value(n), i));
  }
  if (lane == 0) tops[warp] = top, masses[warp] = mass;
#pragma unroll
  for (int i = 0; i < OWN; i++) mixed[warp][32 * i + lane] = sums[i];
  __syncthreads();
  for (int column = thread_number(); column < A::width; column += 32 * A::warps) {
    const Merged all = merge(
        A::warps, [&](int w) { return tops[w]; }, [&](int w) { return masses[w]; },
        [&](int w) { return mixed[w][column]; });
    tile.store(0, column, all.mean, all.log_weight);
  }
}

}  // namespace kiln
