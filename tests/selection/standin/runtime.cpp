// The stand-in's scheduler. It is compiled without sanitizers, so ThreadSanitizer sees only the order announced here:
// barriers, and the start and end of each block. A shuffle orders nothing, as on a GPU.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cuda_runtime.h"

// Null unless the program is linked with ThreadSanitizer.
extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

Controls standin_controls = {/*sms=*/2, 0, 0, 0, 0, 0, 0, 0, 0, 0};

namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kThreadsMax = 1024;
constexpr size_t kStackBytes = 128 << 10;
constexpr unsigned kSwitchWithoutOrder = 1;

enum class Wait { kWarpBarrier, kShuffle, kBlockBarrier, kExit };

struct Fiber {
  void* registers[5];
  void* sanitizer_fiber;
  bool started;
  Wait wait;
  int line;  // Of the barrier it waits at.
};

// Meetings alternate between two slots, so that a thread which has gone on to the next cannot disturb the last.
struct Warp {
  unsigned meetings;
  uint64_t shuffled[2][kLanes];
  uint64_t order[2];
};

Fiber host, fibers[kThreadsMax];
Warp warps[kThreadsMax / kLanes];
unsigned block_meetings;
uint64_t block_order[2], start_order, exit_order;
void (*thread_body)(void*);
void* thread_closure;
std::mutex one_launch_at_a_time;

// "file:line" of a barrier or fence to leave out, to show that the tests would notice.
const char* const removed_barrier = getenv("STANDIN_REMOVE_BARRIER");

void announce(uint64_t* order) {
  if (__tsan_release) __tsan_release(order);
}

void observe(uint64_t* order) {
  if (__tsan_acquire) __tsan_acquire(order);
}

void fiber_main();

// The builtin jumps cost nanoseconds, where swapcontext makes a system call.
__attribute__((noinline, noreturn)) void jump_to(Fiber& fiber) {
  if (fiber.started) __builtin_longjmp(fiber.registers, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  // The offset keeps the tops of the stacks from competing for the same cache sets.
  context.uc_stack.ss_size = kStackBytes - (&fiber - fibers) % 64 * 320;
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) refuse("no memory for a stack");
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
  abort();
}

__attribute__((noinline)) void switch_fiber(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers)) return;
  if (__tsan_switch_to_fiber) {
    if (!to.sanitizer_fiber) to.sanitizer_fiber = __tsan_create_fiber(0);
    __tsan_switch_to_fiber(to.sanitizer_fiber, kSwitchWithoutOrder);
  }
  jump_to(to);
}

void wait_for(Wait wait, int line = 0) {
  Fiber& self = fibers[threadIdx.x];
  self.wait = wait;
  self.line = line;
  switch_fiber(self, host);
}

void fiber_main() {
  while (true) {
    observe(&start_order);
    thread_body(thread_closure);
    announce(&exit_order);
    wait_for(Wait::kExit);
  }
}

unsigned in_turn(unsigned step, unsigned count) { return standin_controls.reversed ? count - 1 - step : step; }

void require_same_wait(const Fiber* group, unsigned count) {
  for (unsigned i = 1; i < count; ++i) {
    if (group[i].wait != group[0].wait || group[i].line != group[0].line) refuse("a divergent wait");
  }
}

// A warp runs as far ahead of the others as it can, which is the schedule most likely to expose a missing barrier.
void run_warp(unsigned warp) {
  Fiber* lanes = &fibers[warp * kLanes];
  do {
    for (unsigned step = 0; step < kLanes; ++step) {
      threadIdx.x = warp * kLanes + in_turn(step, kLanes);
      switch_fiber(host, fibers[threadIdx.x]);
    }
    require_same_wait(lanes, kLanes);
    ++warps[warp].meetings;
  } while (lanes->wait == Wait::kWarpBarrier || lanes->wait == Wait::kShuffle);
}

void run_block(unsigned threads) {
  note_block();
  announce(&start_order);
  do {
    for (unsigned step = 0; step < threads / kLanes; ++step) run_warp(in_turn(step, threads / kLanes));
    require_same_wait(fibers, threads);
    ++block_meetings;
    note_barrier();
  } while (fibers->wait != Wait::kExit);
  observe(&exit_order);
}

bool is_removed(const char* file, int line) {
  if (!removed_barrier) return false;
  const char* colon = strchr(removed_barrier, ':');
  return atoi(colon + 1) == line && strncmp(removed_barrier, file, colon - removed_barrier) == 0;
}

cudaError_t begin_queued_call(cudaStream_t stream) {
  const cudaError_t status = begin_call();
  return reinterpret_cast<int64_t>(stream) == standin_controls.stream ? status : cudaErrorInvalidValue;
}

}  // namespace

void refuse(const char* what) {
  fprintf(stderr, "CUDA stand-in: %s in block %u\n", what, blockIdx.x);
  abort();
}

cudaError_t begin_call() {
  const bool fails = ++standin_controls.calls == standin_controls.failing_call;
  return fails ? static_cast<cudaError_t>(standin_controls.failure) : cudaSuccess;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, void (*thread)(void*), void* closure) {
  const std::lock_guard<std::mutex> lock(one_launch_at_a_time);
  if (const cudaError_t status = begin_queued_call(config.stream)) return status;
  const unsigned threads = config.blockDim.x;
  if (config.gridDim.x == 0 || threads == 0 || threads > kThreadsMax || threads % kLanes) {
    return cudaErrorInvalidConfiguration;
  }

  ++standin_controls.launches;
  note_launch();
  host.started = true;
  if (__tsan_get_current_fiber) host.sanitizer_fiber = __tsan_get_current_fiber();
  thread_body = thread;
  thread_closure = closure;
  blockDim = config.blockDim;
  gridDim = config.gridDim;
  // A prime larger than any grid reaches each block once.
  const uint64_t stride = standin_controls.scattered ? 2654435761 : 1;
  for (unsigned step = 0; step < gridDim.x; ++step) {
    blockIdx.x = in_turn(step, gridDim.x) * stride % gridDim.x;
    run_block(threads);
  }
  return cudaSuccess;
}

void block_barrier(const char* file, int line) {
  if (is_removed(file, line)) return;
  uint64_t* order = &block_order[block_meetings % 2];
  announce(order);
  wait_for(Wait::kBlockBarrier, line);
  observe(order);
}

void warp_barrier(const char* file, int line) {
  if (is_removed(file, line)) return;
  Warp& warp = warps[threadIdx.x / kLanes];
  uint64_t* order = &warp.order[warp.meetings % 2];
  announce(order);
  wait_for(Wait::kWarpBarrier, line);
  observe(order);
}

void fence(const char* file, int line) {
  if (!is_removed(file, line)) note_fence();
}

uint64_t exchange(unsigned mask, uint64_t value, unsigned source_lane) {
  if (mask != ~0u) refuse("a shuffle in part of a warp");
  Warp& warp = warps[threadIdx.x / kLanes];
  uint64_t* slots = warp.shuffled[warp.meetings % 2];
  slots[threadIdx.x % kLanes] = value;
  wait_for(Wait::kShuffle);
  return slots[source_lane];
}

}  // namespace standin

const char* cudaGetErrorString(cudaError_t) { return "an error of the stand-in"; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return standin::begin_call();
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = static_cast<int>(standin::standin_controls.sms);
  return standin::begin_call();
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  const cudaError_t status = standin::begin_queued_call(stream);
  if (status != cudaSuccess) return status;
  ++standin::standin_controls.memsets;
  memset(memory, byte, bytes);
  return cudaSuccess;
}
