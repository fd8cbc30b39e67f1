// The shape of a full block, and what the threads of a block of any power of two up to that compute together.
//
// The collectives leave their shared memory in use when they return. Put a barrier between two calls of the same one.
#pragma once

#include <cstring>

#include "formats.cuh"

namespace fusedloss {

constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 2;  // Leaves a thread 64 registers and keeps 64 KB of loads in flight on each SM.
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kWholeWarp = 0xffffffffu;

#define FUSEDLOSS_KERNEL __global__ void __launch_bounds__(kThreads, kBlocksPerSm)

__device__ inline unsigned lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline unsigned warp_index() { return threadIdx.x / kWarpSize; }

template <class T>
__device__ T shuffle_xor(T value, int distance) {
  static_assert(sizeof(T) % sizeof(unsigned) == 0);
  unsigned words[sizeof(T) / sizeof(unsigned)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(kWholeWarp, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Adds the threads' values in a fixed order. Every thread gets the result.
template <class T>
__device__ T block_sum(T value) {
  __shared__ T of_warp[kWarps];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value = value + shuffle_xor(value, distance);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  const unsigned warps = blockDim.x / kWarpSize;
  value = of_warp[lane_index() & (warps - 1)];
  for (int distance = warps / 2; distance > 0; distance /= 2) value = value + shuffle_xor(value, distance);
  return value;
}

// The sum of the values of all threads with a lower index.
__device__ inline Count block_sum_before(Count value) {
  __shared__ Count of_warp[kWarps];
  Count through = value;
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const Count earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  if (lane_index() == kWarpSize - 1) of_warp[warp_index()] = through;
  __syncthreads();
  for (unsigned warp = 0; warp < warp_index(); ++warp) through += of_warp[warp];
  return through - value;
}

}  // namespace fusedloss
