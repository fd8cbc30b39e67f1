// The host side: the C interface, and the launches behind it.
#include "select.h"

#include "many_blocks.cuh"
#include "one_block.cuh"
#include "partition.cuh"
#include "short_rows.cuh"

#define RETURN_IF_FAILED(call)                \
  do {                                        \
    const cudaError_t status = (call);        \
    if (status != cudaSuccess) return status; \
  } while (false)

namespace fusedloss {
namespace {

struct Launch {
  Count blocks;
  unsigned threads;
  cudaStream_t stream;

  template <class... Arguments>
  cudaError_t operator()(void (*kernel)(Arguments...), Arguments... arguments) const {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(threads);
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};

// A few rows share one wave of blocks. Many would fill it unevenly, so they are cut into about four waves.
Count blocks_per_row(Count rows, int sms) {
  const Count resident = sms * kBlocksPerSm;
  return 4 * rows <= resident || rows == 1 ? resident / rows : (4 * resident + rows - 1) / rows;
}

template <class F>
cudaError_t queue_long_rows(Method method, Batch<F> batch, Workspace<F> workspace, void* memory, cudaStream_t stream) {
  int device = 0, sms = 0;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  RETURN_IF_FAILED(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  const auto blocks = static_cast<unsigned>(smaller<Count>(blocks_per_row(batch.rows, sms), workspace.blocks_max()));
  const auto for_each_row = [&](Count turns) { return Launch{batch.rows * turns, kThreads, stream}; };

  if (method == Method::kBracketThenOneBlock) {
    RETURN_IF_FAILED(for_each_row(1)(choose_from_small_sample<F>, batch, workspace));
    RETURN_IF_FAILED(for_each_row(blocks)(partition<F>, batch, workspace, 0u, blocks));
    return for_each_row(1)(select_in_one_block<F>, batch, workspace, blocks);
  }
  if (method == Method::kBracketThenManyBlocks) {
    RETURN_IF_FAILED(for_each_row(kLargeSampleBlocks)(draw_large_sample<F>, batch, workspace));
    RETURN_IF_FAILED(for_each_row(kEnds + blocks)(partition<F>, batch, workspace, unsigned{kEnds}, blocks));
  } else {
    RETURN_IF_FAILED(cudaMemsetAsync(memory, 0, workspace.bytes(), stream));
  }
  return for_each_row(kLevels<F> * blocks + 1)(select_in_many_blocks<F>, batch, workspace, blocks);
}

template <class F>
cudaError_t queue_selection(Batch<F> batch, int brackets, void* memory, cudaStream_t stream) {
  const Method method = method_for(batch.rows, batch.length);
  if (method == Method::kTeams) {
    const unsigned lanes = team_size_for(batch.length);
    const Count blocks = (Count{batch.rows} * lanes + kShortRowThreads - 1) / kShortRowThreads;
    return Launch{blocks, kShortRowThreads, stream}(select_in_teams<F>, batch, lanes);
  }
  const Workspace<F> workspace(memory, batch.rows, batch.length, brackets);
  if (method == Method::kOneBlock) {
    return Launch{batch.rows, block_size_for(batch.length), stream}(select_in_one_block<F>, batch, workspace, 0u);
  }
  if (!memory || reinterpret_cast<uintptr_t>(memory) % sizeof(uint4)) return cudaErrorInvalidValue;
  return queue_long_rows(method, batch, workspace, memory, stream);
}

// Only a trim at both ends can have two brackets that hold items.
int brackets_of(const fusedloss_window& window) {
  const auto may_drop = [](const fusedloss_fraction& fraction) { return fraction.address || fraction.value != 0; };
  return window.kind == FUSEDLOSS_TRIM && may_drop(window.upper) && may_drop(window.lower) ? 2 : 1;
}

bool is_valid(const fusedloss_window* window) {
  return window && window->kind >= FUSEDLOSS_TAIL && window->kind <= FUSEDLOSS_MEDIAN && window->k >= 0;
}

bool is_valid(int64_t rows, int64_t length) {
  return rows >= 0 && rows <= INT32_MAX && static_cast<Count>(length) <= kItemsMax / larger<int64_t>(rows, 1);
}

// Calls `use` with an object of the format's type.
template <class Result, class Use>
Result with_format(int format, Result if_unknown, Use use) {
  switch (format) {
    case FUSEDLOSS_FLOAT16: return use(Float16{});
    case FUSEDLOSS_BFLOAT16: return use(BFloat16{});
    case FUSEDLOSS_FLOAT32: return use(Float32{});
    case FUSEDLOSS_FLOAT64: return use(Float64{});
    default: return if_unknown;
  }
}

}  // namespace
}  // namespace fusedloss

using namespace fusedloss;

int fusedloss_probe(void) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, select_in_one_block<Float32>);
}

const char* fusedloss_error_text(int status) { return cudaGetErrorString(static_cast<cudaError_t>(status)); }

int64_t fusedloss_workspace_bytes(int64_t rows, int64_t length, int format, const fusedloss_window* window) {
  if (!is_valid(window) || !is_valid(rows, length)) return 0;
  return with_format(format, Count{0}, [&](auto tag) {
    return Workspace<decltype(tag)>(nullptr, rows, length, brackets_of(*window)).bytes();
  });
}

int64_t fusedloss_sample_positions(int64_t rows, int64_t length, int64_t* positions) {
  const unsigned size = sample_size_for(method_for(rows, length));
  for (unsigned index = 0; positions && index < size; ++index) positions[index] = sample_position(index, size, length);
  return size;
}

int fusedloss_select_rows(const void* items, int64_t rows, int64_t length, int format, const double* counts,
                          const fusedloss_window* window, void* values, double* cuts, void* workspace, void* stream) {
  if (!is_valid(window) || !is_valid(rows, length)) return cudaErrorInvalidValue;
  if (rows == 0) return cudaSuccess;
  if ((length && !items) || !values || !cuts) return cudaErrorInvalidValue;
  return with_format(format, cudaErrorInvalidValue, [&](auto tag) {
    using F = decltype(tag);
    if (reinterpret_cast<uintptr_t>(items) % sizeof(typename F::Bits)) return cudaErrorInvalidValue;
    const Batch<F> batch = {static_cast<const typename F::Bits*>(items),
                            counts,
                            static_cast<Count>(length),
                            static_cast<unsigned>(rows),
                            Window(*window),
                            static_cast<typename F::Real*>(values),
                            cuts};
    return queue_selection(batch, brackets_of(*window), workspace, static_cast<cudaStream_t>(stream));
  });
}
