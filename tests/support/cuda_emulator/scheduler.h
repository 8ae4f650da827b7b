// What a running kernel may ask of the emulated device.
#pragma once
#include <functional>
typedef std::function<void()> Call;
struct Dim { unsigned x, y, z; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim;
void sync_block();
void sync_warp();
int this_lane();
void* warp_slot(int lane);
[[noreturn]] void fail(const char* why);
}
