// A run of items in device memory, and the one loop that reads it.
#pragma once

#include "block.cuh"

namespace fusedloss {

constexpr int kLoadsInFlight = 4;

// One block's part in a sweep: it is number `index` of the `blocks` that share the work.
struct Share {
  unsigned index;
  unsigned blocks;
  unsigned threads;

  // Among full blocks, whose size the compiler then knows.
  __device__ static Share among(unsigned index, unsigned blocks) { return {index, blocks, kThreads}; }
  __device__ static Share alone() { return {0, 1, blockDim.x}; }
};

// The items must not be written by the kernel that reads them: loads take the read-only path.
template <class F>
class Span {
 public:
  using Bits = typename F::Bits;
  static constexpr int kPerLoad = sizeof(uint4) / sizeof(Bits);
  static constexpr int kPerTile = kThreads * kLoadsInFlight * kPerLoad;

  __host__ __device__ Span(const Bits* data, Count length) : data_(data), length_(length) {}

  __device__ const Bits* data() const { return data_; }
  __host__ __device__ Count length() const { return length_; }
  __host__ __device__ Count tiles() const { return (length_ + kPerTile - 1) / kPerTile; }
  __device__ Bits operator[](Count index) const { return __ldg(data_ + index); }

  // Calls `visit` on each item of this block's share. An item's index alone decides its thread and its place in the
  // order, so a sum does not depend on the address. All threads of the block call `after_tile` together, at most
  // kPerTile / kThreads items apart; one item may follow the last call.
  template <class Visit, class AfterTile>
  __device__ __forceinline__ void sweep(Share share, Visit visit, AfterTile after_tile) const {
    const bool aligned = reinterpret_cast<uintptr_t>(data_) % sizeof(uint4) == 0;
    const Count vectors = length_ / kPerLoad;

    const unsigned threads = share.threads, tile = threads * kLoadsInFlight;
    for (Count start = share.index * tile; start < vectors; start += share.blocks * tile) {
      const unsigned present = static_cast<unsigned>(smaller<Count>(vectors - start, tile));
      const Bits* first = data_ + (start + threadIdx.x) * kPerLoad;
      uint4 loaded[kLoadsInFlight] = {};
      const auto load_tile = [&](auto load_vector) {
#pragma unroll
        for (int load = 0; load < kLoadsInFlight; ++load) {
          if (load * threads + threadIdx.x < present) loaded[load] = load_vector(first + load * threads * kPerLoad);
        }
      };
      if (aligned) {
        load_tile([](const Bits* address) { return __ldg(reinterpret_cast<const uint4*>(address)); });
      } else {
        load_tile([](const Bits* address) { return load_item_by_item(address); });
      }
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        if (load * threads + threadIdx.x >= present) continue;
        Bits unpacked[kPerLoad];
        memcpy(unpacked, &loaded[load], sizeof(uint4));
#pragma unroll
        for (int item = 0; item < kPerLoad; ++item) visit(unpacked[item]);
      }
      after_tile();
    }

    // The items after the last whole vector.
    const Count loose = vectors * kPerLoad + threadIdx.x;
    if (share.index == 0 && loose < length_) visit((*this)[loose]);
  }

  template <class Visit>
  __device__ __forceinline__ void sweep(Share share, Visit visit) const {
    sweep(share, visit, [] {});
  }

 private:
  __device__ static uint4 load_item_by_item(const Bits* address) {
    Bits items[kPerLoad];
#pragma unroll
    for (int item = 0; item < kPerLoad; ++item) items[item] = __ldg(address + item);
    uint4 vector;
    memcpy(&vector, items, sizeof(uint4));
    return vector;
  }

  const Bits* data_;
  Count length_;
};

}  // namespace fusedloss
