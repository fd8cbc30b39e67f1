// How the blocks of one launch work in stages, where each stage would otherwise be a launch.
#pragma once

#include "block.cuh"

namespace fusedloss {

// Numbers the blocks of one row in the order in which they start. A block's turn, not its index, decides its work.
//
// A block waits only for lower turns. Those are running or done, so the wait ends however few blocks the GPU can hold
// at once and in whatever order it starts them. All threads of a block call these together. It must start zeroed.
class Turns {
 public:
  __device__ unsigned take() {
    __shared__ unsigned turn;
    if (threadIdx.x == 0) turn = static_cast<unsigned>(atomicAdd(&started_, Count{1}));
    __syncthreads();
    return turn;
  }

  // Returns when the turns before `first_of_stage` have finished and what they posted can be read. Counting them is
  // enough, as long as no later turn finishes without having waited here.
  __device__ void wait_for_turns_before(unsigned first_of_stage) {
    if (threadIdx.x == 0) {
      while (__nv_atomic_load_n(&finished_, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE) < first_of_stage) {
        __nanosleep(kNanosecondsBetweenPolls);
      }
      __threadfence();
    }
    __syncthreads();
  }

  __device__ void finish() {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&finished_, Count{1});
    }
  }

 private:
  static constexpr unsigned kNanosecondsBetweenPolls = 100;
  Count started_;
  Count finished_;
};

// A value that one stage leaves for a later stage of the same launch.
// Unlike the items it must not take the read-only path, which a fence does not refresh.
template <class T>
class Posted {
 public:
  __device__ T read() const {
    Count words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __ldca(words_ + i);
    T value;
    memcpy(&value, words, sizeof(T));
    return value;
  }

  __device__ void write(T value) {
    Count words[kWords];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < kWords; ++i) __stcg(words_ + i, words[i]);
  }

  // For a Count that several blocks contribute to.
  __device__ void add(Count term) { atomicAdd(words_, term); }
  __device__ void raise_to(Count floor) { atomicMax(words_, floor); }

 private:
  static_assert(sizeof(T) % sizeof(Count) == 0);
  static constexpr int kWords = sizeof(T) / sizeof(Count);
  Count words_[kWords];
};

}  // namespace fusedloss
