// Checks what the blocks of one launch pass to each other. They run one after another here, so a missing wait or fence
// would change no result, and ThreadSanitizer sees them as ordered.
//
// A block may read a word that another wrote only along the chain that CUDA's memory model asks for:
//   the writer:  write, barrier, fence, add to a counter
//   the reader:  poll that counter until it includes the addition, fence, barrier, read
// A poll returns the oldest value that it may, so a block learns of no more than it insists on waiting for.
#include <algorithm>
#include <cstdlib>

#include "cuda_runtime.h"

namespace standin {
namespace {

// Fixed tables, because ThreadSanitizer would see races in an allocator's work for different fibers.
constexpr size_t kWordsMax = 1 << 20;
constexpr size_t kBlocksMax = 1 << 13;

// Blocks are numbered through all launches, so the tables need no clearing.
struct History {
  uint64_t writer, reader;
};

struct Signal {
  const Word* counter;
  Word value;
};

struct Block {
  bool wrote_since_barrier;
  bool releasing;  // Its last fence came after a barrier that came after all its writes.
  unsigned fencing_thread;
  Word polls;
  Signal polled, fenced, acquired;  // The value it has seen, at each link of the reader's chain.
};

History histories[kWordsMax];
Signal releases[kBlocksMax];
uint64_t number, first_of_launch;
Block block;

// Added to what a poll returns, to show that the tests would notice a wait for the wrong number of blocks.
const long long miscount = getenv("STANDIN_MISCOUNT") ? atoll(getenv("STANDIN_MISCOUNT")) : 0;

History& history_of(const Word* address) { return histories[reinterpret_cast<uintptr_t>(address) / 8 % kWordsMax]; }
bool is_another_of_this_launch(uint64_t other) { return other >= first_of_launch && other != number; }

}  // namespace

void note_launch() { first_of_launch = number + 1; }

void note_block() {
  releases[++number % kBlocksMax] = {};
  block = {};
}

void note_barrier() {
  block.wrote_since_barrier = false;
  block.acquired = block.fenced;
}

void note_fence() {
  block.releasing = !block.wrote_since_barrier;
  block.fencing_thread = threadIdx.x;
  block.fenced = block.polled;
}

void note_write(const Word* address) {
  History& history = history_of(address);
  if (is_another_of_this_launch(history.reader)) refuse("a race between blocks: a write after another's read");
  history.writer = number;
  // Only a block's very last write can be the signal that it is done.
  const bool signals = block.releasing && block.fencing_thread == threadIdx.x;
  releases[number % kBlocksMax] = signals ? Signal{address, *address} : Signal{};
  block.releasing = false;
  block.wrote_since_barrier = true;
}

void note_read(const Word* address) {
  History& history = history_of(address);
  if (history.reader != number) count_load(sizeof(Word));
  history.reader = number;
  if (!is_another_of_this_launch(history.writer)) return;
  const Signal release = releases[history.writer % kBlocksMax];
  if (!release.counter || release.counter != block.acquired.counter || release.value > block.acquired.value) {
    refuse("a race between blocks: a read of what may not have arrived");
  }
}

Word poll(const Word* counter) {
  if (block.polls > *counter) refuse("a wait for a block that may never start");
  block.polled = {counter, block.polls++};
  return std::max(0LL, static_cast<long long>(block.polled.value) + miscount);
}

}  // namespace standin
