// Stands in for libcuda and libcudart. Blocks run in turn, and their threads as coroutines.
//
// A cubin's kernels are in a library that is named by its hash, in the folder EMULATED_KERNELS.
// Device memory starts as NaN and ends at a guard page, and alternate blocks run their threads in
// opposite orders, so that reading past the end, reading before writing and a missing barrier all
// show. CUDA_VERSION and SM, which the build defines, are what the driver says of itself.
// If EMULATED_LOG names a file, each launch adds a line to it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "scheduler.h"

namespace {
enum State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };
struct Thread {
  jmp_buf place;
  bool made;
  State state;
  Dim index;
  // Shuffles use these in turn, so that one cannot overwrite what a lane has yet to read.
  uint64_t slots[2];
  int turn;
  std::vector<std::pair<void*, const void*>> copies;
  char stack[64 * 1024];
} threads[1024];
jmp_buf scheduler;
int current;
size_t allocated, moved, on_tensor_cores;
std::map<char*, char*> memory;  // the end of each allocation, and its start
struct Function {
  std::string name;
  void (*bind)(void**, Dim, Call*);
};
struct Launch {
  Function* function;
  Dim grid, block;
  Call call;
};
typedef std::vector<Launch> Graph;
const Launch* running;
Graph* capturing;
char capture_stream;

void pause_at(State state) {
  threads[current].state = state;
  if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    running->call.run(running->call.arguments);
    if (!threads[current].copies.empty()) fail("a thread ends before its copies");
    pause_at(DONE);
  }
}

void meet_whole_warp() {
  if (threads[current ^ 1].state == DONE || threads[current ^ 16].state == DONE)
    fail("only part of a warp is at a matrix instruction");
  pause_at(AT_WARP_BARRIER);
}

// A context only starts a thread. Switching contexts takes a system call, and jumping does not.
void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.made) _longjmp(thread.place, 1);
  thread.made = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

bool release(int first, int end, State barrier) {
  bool any = false;
  for (int i = first; i < end; i++) {
    if (threads[i].state != barrier && threads[i].state != DONE) return false;
    any |= threads[i].state == barrier;
  }
  for (int i = first; i < end; i++)
    if (threads[i].state == barrier) threads[i].state = READY;
  return any;
}

void run_block(int count, bool backwards) {
  for (int i = 0; i < count; i++) threads[i].state = READY, threads[i].turn = 0;
  int warps = (count + 31) / 32;
  do {
    for (int w = 0; w < warps; w++) {
      int first = 32 * (backwards ? warps - 1 - w : w), end = first + 32 < count ? first + 32 : count;
      do {
        for (int i = first; i < end; i++) {
          current = backwards ? first + end - 1 - i : i;
          threadIdx = threads[current].index;
          if (threads[current].state == READY) resume(threads[current]);
        }
      } while (release(first, end, AT_WARP_BARRIER));
    }
  } while (release(0, count, AT_BLOCK_BARRIER));
  for (int i = 0; i < count; i++)
    if (threads[i].state != DONE) fail("threads wait at different barriers");
}

void note(const char* what, const char* name = "", Dim grid = {}, Dim block = {}) {
  static FILE* log = getenv("EMULATED_LOG") ? fopen(getenv("EMULATED_LOG"), "a") : nullptr;
  if (!log) return;
  fprintf(log, "%s,%s,%u,%u,%zu,%zu\n", what, name, grid.x * grid.y * grid.z, block.x * block.y * block.z, moved,
          on_tensor_cores);
  moved = on_tensor_cores = 0;
  fflush(log);
}

void run(const Launch& launch, const char* how) {
  static unsigned blocks;
  Dim grid = launch.grid;
  blockDim = launch.block;
  running = &launch;
  unsigned count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned n = 0; n < count; n++)
    threads[n].index = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
        run_block(count, blocks++ % 2);
  note(how, launch.function->name.c_str(), grid, blockDim);
}

// The double is first cut to a float, rounding to odd, so that the result is rounded only once.
// `volatile` keeps the compiler from converting between halves and doubles, which is a slow call.
half fma_half(float a, float b, volatile float c) {
  double exact = (double)(a * b) + c;
  uint64_t &bits = (uint64_t&)exact, beyond_float = (1 << 29) - 1;
  if (bits & beyond_float) bits = (bits & ~beyond_float) | (beyond_float + 1);
  volatile float narrow = exact;
  return narrow;
}

int outside_capture() {
  if (capturing) fail("only launches can be captured in a graph");
  return 0;
}
}  // namespace

extern "C" {
Dim threadIdx, blockIdx, blockDim;
void sync_block() { pause_at(AT_BLOCK_BARRIER); }
void sync_warp() { pause_at(AT_WARP_BARRIER); }
int this_lane() { return current % 32; }
uint64_t shuffle(uint64_t value, int lane) {
  int turn = threads[current].turn ^= 1;
  threads[current].slots[turn] = value;
  sync_warp();
  return threads[current / 32 * 32 + lane].slots[turn];
}
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  half *x = (half*)&a, *y = (half*)&b, *z = (half*)&c;
  for (int i = 0; i < 2; i++) z[i] = fma_half(x[i], y[i], z[i]);
  return c;
}
uint32_t pick_bytes(uint64_t bytes, uint32_t digits) {
  uint32_t picked = 0;
  for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (digits >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
// The strides here are those of CUTLASS's MMA_Traits and Copy_Traits, which describe these
// instructions in other terms than the kernels do. A lane is (lane % 4, lane / 4), a value's number
// is cut into its bits, and a matrix lies column by column. B is transposed.
void multiply_fragments(float* sums, const uint32_t* operands) {
  static struct { float a[16 * 16], b[8 * 16]; } matrices[32][2];
  auto& [a, b] = matrices[current / 32][threads[current].turn ^= 1];
  const int low = this_lane() % 4, high = this_lane() / 4;
  const half* own = (const half*)operands;
  for (int v = 0; v < 8; v++) a[32 * low + high + v % 2 * 16 + v / 2 % 2 * 8 + v / 4 * 128] = own[v];
  for (int v = 0; v < 4; v++) b[16 * low + high + v % 2 * 8 + v / 2 * 64] = own[8 + v];
  meet_whole_warp();
  on_tensor_cores += 4 * 16;
  for (int v = 0; v < 4; v++) {
    const int at = 32 * low + high + v % 2 * 16 + v / 2 * 8;
    float sum = sums[v];
    for (int k = 0; k < 16; k++) sum += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
    sums[v] = sum;
  }
}
void transpose_fragments(uint32_t* words, const void* row) {
  static uint16_t matrices[32][2][32 * 8];
  uint16_t* rows = matrices[current / 32][threads[current].turn ^= 1];
  memcpy(rows + 8 * this_lane(), row, 16);
  meet_whole_warp();
  for (int v = 0; v < 8; v++) {
    const int bit = 256 * (this_lane() % 4) + 16 * (this_lane() / 4) + v % 2 * 128 + v / 2 * 1024;
    ((uint16_t*)words)[v] = rows[bit / 16];
  }
}
static void count(char* at, size_t bytes);
void start_copy(void* to, const void* from) {
  if ((uintptr_t)to % 16 || (uintptr_t)from % 16) fail("a copy is misaligned");
  count((char*)from, 16);
  memset(to, 0xff, 16);
  threads[current].copies.emplace_back(to, from);
}
void finish_copies() {
  for (auto [to, from] : threads[current].copies) from ? memcpy(to, from, 16) : memset(to, 0, 16);
  threads[current].copies.clear();
}
void fail(const char* why) {
  fprintf(stderr, "emulated GPU: %s\n", why);
  abort();
}

// Kernels that are built with the address sanitizer's hooks call these for each load and store.
static void count(char* at, size_t bytes) {
  auto after = memory.upper_bound(at);
  if (after != memory.end() && at >= after->second) moved += bytes;
}
#define HOOKS(access) \
  HOOK(access, 1) HOOK(access, 2) HOOK(access, 4) HOOK(access, 8) HOOK(access, 16) \
  void __asan_##access##N_noabort(char* at, size_t bytes) { count(at, bytes); }
#define HOOK(access, bytes) void __asan_##access##bytes##_noabort(char* at) { count(at, bytes); }
HOOKS(load) HOOKS(store)
void __asan_handle_no_return() {}

struct Config { Dim grid, block; unsigned shared; void* stream; };
int cuLaunchKernelEx(const Config* config, Function* function, void** parameters, void**) {
  Launch launch{function, config->grid, config->block};
  Dim grid = launch.grid;
  int count = launch.block.x * launch.block.y * launch.block.z;
  if (count < 1 || count > 1024 || !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535)
    fail("a launch has an invalid shape");
  function->bind(parameters, launch.block, &launch.call);
  if (!!capturing != (config->stream == &capture_stream)) fail("a launch is on the wrong stream");
  capturing ? capturing->push_back(launch) : run(launch, "launch");
  return 0;
}
int cudaStreamCreate(void** stream) { return *stream = &capture_stream, 0; }
int cudaStreamBeginCapture(void*, int) { return outside_capture(), capturing = new Graph, 0; }
int cudaStreamEndCapture(void*, Graph** graph) { return *graph = capturing, capturing = nullptr, 0; }
int cudaGraphInstantiate(Graph** made, Graph* graph, uint64_t) { return *made = new Graph(*graph), 0; }
int cudaGraphDestroy(Graph* graph) { return delete graph, 0; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, 0; }
int cudaGraphLaunch(Graph* graph, void*) {
  note("graph");
  for (const Launch& launch : *graph) run(launch, "replay");
  return outside_capture();
}
int cuModuleLoadData(const void** module, const char* image) {
  if (memcmp(image, "\177ELF", 4)) fail("a module is not a cubin");
  *module = image;
  return 0;
}
int cuModuleGetFunction(Function** function, const char* image, const char* name) {
  uint64_t sections;
  memcpy(&sections, image + 40, 8);
  std::string code = std::string(".text.") + name;
  if (!memmem(image, sections, code.c_str(), code.size() + 1)) fail("a cubin lacks a kernel");
  uint64_t low = 1, high = 0;  // Adler-32, whose sums fit 64 bits up to 380 MB
  for (uint64_t i = 0; i < sections; i++) high += low += (uint8_t)image[i];
  low %= 65521, high %= 65521;
  std::string path = getenv("EMULATED_KERNELS") + ("/" + std::to_string(high << 16 | low)) + ".so";
  dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);  // for the scheduler's functions
  void* kernels = dlopen(path.c_str(), RTLD_NOW);
  void* bind = kernels ? dlsym(kernels, (std::string("bind_") + name).c_str()) : nullptr;
  if (!bind) fail(dlerror());
  *function = new Function{name, (decltype(Function::bind))bind};
  return 0;
}

int cudaMalloc(void** data, size_t bytes) {
  size_t page = getpagesize(), used = (bytes + 255) / 256 * 256, whole = (used + page - 1) / page * page;
  char* base = (char*)mmap(0, whole + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(base + whole, page, PROT_NONE);
  *data = memset(base + whole - used, 0xff, used);
  allocated += used;
  memory[base + whole] = base + whole - used;
  return outside_capture();
}
int cudaMallocHost(void** data, size_t bytes) { return cudaMalloc(data, bytes); }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, void*) {
  memmove(to, from, bytes);
  return outside_capture();
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 75 ? SM / 10 : attribute == 76 ? SM % 10 : 1024;
  return 0;
}
int cudaDeviceGetAttribute(int* value, int attribute, int) { return cuDeviceGetAttribute(value, attribute, 0); }
int cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = (*total = 1ul << 34) - allocated, 0; }
int cudaGetDeviceProperties(char* properties, int) {
  size_t* total_memory = (size_t*)(properties + 288);  // all that MLC's engine reads
  size_t free;
  return cudaMemGetInfo(&free, total_memory);
}
int cudaStreamCreateWithFlags(void** stream, unsigned) { return *stream = threads, 0; }
int cudaStreamSynchronize(void*) { return outside_capture(); }

#define NOTHING(name) int name() { return 0; }
NOTHING(cuInit) NOTHING(cuModuleUnload) NOTHING(cuFuncSetAttribute) NOTHING(cudaSetDevice)
NOTHING(cudaFree) NOTHING(cudaFreeHost) NOTHING(cudaGetLastError) NOTHING(cudaPeekAtLastError)
NOTHING(cudaEventCreate) NOTHING(cudaEventDestroy) NOTHING(cudaEventRecord)
NOTHING(cudaStreamDestroy) NOTHING(cudaStreamWaitEvent)

#define ABSENT(name) int name() { fail(#name " is not emulated"); }
ABSENT(cuDeviceGetName) ABSENT(cuGetErrorName) ABSENT(cuGetErrorString) ABSENT(cuTensorMapEncodeTiled)
ABSENT(cudaEventElapsedTime) ABSENT(cudaEventSynchronize)
ABSENT(cudaGetErrorName) ABSENT(cudaGetErrorString) ABSENT(cudaMemcpyPeerAsync)
}
