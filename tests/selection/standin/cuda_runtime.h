// A stand-in for the part of CUDA that csrc/ uses, so that the same source compiles with g++ and runs on the CPU.
//
// A launch runs at once, a block at a time, with a fiber for each thread. Device memory is host memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() standin::block_barrier(__FILE_NAME__, __LINE__)
#define __threadfence() standin::fence(__FILE_NAME__, __LINE__)
#define __syncwarp() standin::warp_barrier(__FILE_NAME__, __LINE__)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t : int { cudaSuccess = 0, cudaErrorInvalidValue = 1, cudaErrorInvalidConfiguration = 9 };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace standin {

// What a test sets and observes. `Controls` in emulation.py has the same fields.
struct Controls {
  int64_t sms;
  int64_t reversed;      // Run blocks, warps and lanes from last to first.
  int64_t scattered;     // Run blocks in an order that jumps about the grid.
  int64_t failing_call;  // The runtime call with this number, counted from 1, returns `failure`.
  int64_t failure;
  int64_t stream;  // Work queued on any other stream is refused.
  int64_t calls;
  int64_t launches;
  int64_t memsets;
  int64_t bytes_loaded;  // Through __ldg, and through __ldca once for each block and word.
};

extern "C" __attribute__((visibility("default"))) Controls standin_controls;

cudaError_t begin_call();
cudaError_t run_grid(const cudaLaunchConfig_t& config, void (*thread)(void*), void* closure);
void block_barrier(const char* file, int line);
void warp_barrier(const char* file, int line);
uint64_t exchange(unsigned mask, uint64_t value, unsigned source_lane);
void fence(const char* file, int line);
void refuse(const char* what);

// visibility.cpp follows the 64-bit words that blocks pass to each other.
using Word = unsigned long long;
void note_launch();
void note_block();
void note_barrier();
void note_fence();
void note_read(const Word* address);
void note_write(const Word* address);
Word poll(const Word* counter);

__attribute__((no_sanitize("thread"))) inline void count_load(size_t bytes) { standin_controls.bytes_loaded += bytes; }

}  // namespace standin

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return standin::begin_call();
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  auto thread = [&] { kernel(arguments...); };
  return standin::run_grid(*config, [](void* closure) { (*static_cast<decltype(thread)*>(closure))(); }, &thread);
}

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) standin::refuse("a misaligned load");
  standin::count_load(sizeof(T));
  return *address;
}

inline standin::Word __ldca(const standin::Word* address) {
  standin::note_read(address);
  return *address;
}

inline void __stcg(standin::Word* address, standin::Word value) {
  *address = value;
  standin::note_write(address);
}

// For shared memory. Fibers never interrupt each other, so only ThreadSanitizer needs to be told that it is atomic.
inline unsigned atomicAdd(unsigned* address, unsigned value) {
#ifdef __SANITIZE_THREAD__
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
#else
  return (*address += value) - value;
#endif
}

inline standin::Word atomicAdd(standin::Word* address, standin::Word value) {
  const standin::Word old = __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
  standin::note_write(address);
  return old;
}

inline void atomicMax(standin::Word* address, standin::Word value) {
  if (__atomic_load_n(address, __ATOMIC_RELAXED) < value) __atomic_store_n(address, value, __ATOMIC_RELAXED);
  standin::note_write(address);
}

enum { __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE };
inline standin::Word __nv_atomic_load_n(standin::Word* address, int, int) { return standin::poll(address); }
inline void __nanosleep(unsigned) {}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return static_cast<T>(standin::exchange(mask, value, lane));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
