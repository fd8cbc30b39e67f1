// A run of items in device memory, and the one loop that reads it.
#pragma once

#include "block.cuh"

namespace fusedloss {

constexpr int kLoadsInFlight = 4;

// One block's part in a sweep: it is number `index` of the `blocks` that share the work.
struct Share {
  unsigned index;
  unsigned blocks;

  __device__ static Share alone() { return {0, 1}; }
  __device__ static Share of_grid() { return {blockIdx.x, gridDim.x}; }
};

// The items must not be written by the kernel that reads them: loads take the read-only path.
template <class F>
class Span {
 public:
  using Bits = typename F::Bits;
  static constexpr int kPerLoad = sizeof(uint4) / sizeof(Bits);
  static constexpr int kPerTile = kThreads * kLoadsInFlight * kPerLoad;

  __host__ __device__ Span(const Bits* data, Count length) : data_(data), length_(length) {}

  __host__ __device__ Count length() const { return length_; }
  __host__ __device__ Count tiles() const { return (length_ + kPerTile - 1) / kPerTile; }
  __device__ Bits operator[](Count index) const { return __ldg(data_ + index); }

  // Calls `visit` on each item of this block's share, always in the same thread and order. All threads of the block
  // call `after_tile` together, at most kPerTile / kThreads items apart; a few items may follow the last call.
  template <class Visit, class AfterTile>
  __device__ __forceinline__ void sweep(Share share, Visit visit, AfterTile after_tile) const {
    const Count to_alignment = (0 - reinterpret_cast<uintptr_t>(data_)) % sizeof(uint4) / sizeof(Bits);
    const Count head = to_alignment < length_ ? to_alignment : length_;
    const Count vectors = (length_ - head) / kPerLoad;
    const uint4* body = reinterpret_cast<const uint4*>(data_ + head);

    constexpr Count kTileVectors = kThreads * kLoadsInFlight;
    for (Count start = share.index * kTileVectors; start < vectors; start += share.blocks * kTileVectors) {
      const unsigned present = static_cast<unsigned>(vectors - start < kTileVectors ? vectors - start : kTileVectors);
      uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        if (load * kThreads + threadIdx.x < present) loaded[load] = __ldg(body + start + threadIdx.x + load * kThreads);
      }
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        if (load * kThreads + threadIdx.x >= present) continue;
        Bits unpacked[kPerLoad];
        memcpy(unpacked, &loaded[load], sizeof(uint4));
#pragma unroll
        for (int item = 0; item < kPerLoad; ++item) visit(unpacked[item]);
      }
      after_tile();
    }

    // The items before and after the aligned body are fewer than a warp.
    const Count loose = threadIdx.x < head ? threadIdx.x : threadIdx.x + vectors * kPerLoad;
    if (share.index == 0 && loose < length_) visit((*this)[loose]);
  }

  template <class Visit>
  __device__ __forceinline__ void sweep(Share share, Visit visit) const {
    sweep(share, visit, [] {});
  }

 private:
  const Bits* data_;
  Count length_;
};

}  // namespace fusedloss
