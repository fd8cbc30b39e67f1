// The host side: the C interface, and the launches behind it.
#include "select.h"

#include <algorithm>

#include "many_blocks.cuh"
#include "one_block.cuh"

#define RETURN_IF_FAILED(call)                \
  do {                                        \
    const cudaError_t status = (call);        \
    if (status != cudaSuccess) return status; \
  } while (false)

namespace fusedloss {
namespace {

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), unsigned blocks, cudaStream_t stream, Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class F>
cudaError_t queue_selection(Problem<F> problem, void* memory, cudaStream_t stream) {
  const Count length = problem.items.length();
  if (length <= kOneBlockMax) return launch(select_in_one_block<F>, 1, stream, problem);
  if (!memory || reinterpret_cast<uintptr_t>(memory) % alignof(State<F>)) return cudaErrorInvalidValue;

  int device = 0, sms = 0;
  RETURN_IF_FAILED(cudaGetDevice(&device));
  RETURN_IF_FAILED(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
  const Count resident = std::min(sms * kBlocksPerSm, kBlocksMax);
  const auto blocks = static_cast<unsigned>(std::min(resident, problem.items.tiles()));

  const auto workspace = Workspace<F>::carve(memory, length);
  if (workspace.capacity) {
    RETURN_IF_FAILED(launch(draw_sample<F>, kSampleSize / kThreads, stream, problem, workspace));
    RETURN_IF_FAILED(launch(partition<F>, kPivots + blocks, stream, problem, workspace));
  } else {
    RETURN_IF_FAILED(cudaMemsetAsync(workspace.state, 0, sizeof(State<F>), stream));
  }
  return launch(select_among_candidates<F>, kLevels<F> * blocks + 1, stream, problem, workspace, blocks);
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

int64_t fusedloss_workspace_bytes(int64_t length, int format) {
  return with_format(format, Count{0}, [&](auto tag) { return Workspace<decltype(tag)>::bytes_for(length); });
}

int64_t fusedloss_sample_positions(int64_t length, int64_t* positions) {
  if (length < static_cast<int64_t>(kBracketMin)) return 0;
  for (unsigned index = 0; positions && index < kSampleSize; ++index) positions[index] = sample_position(index, length);
  return kSampleSize;
}

int fusedloss_select(const void* items, int64_t length, int format, const double* count, double alpha,
                     double alpha_error, int64_t k, int exact, int mean, void* value, double* cut, void* workspace,
                     void* stream) {
  const bool tail_is_valid = k > 0 || (k == 0 && alpha > 0 && alpha <= 1);
  if (!tail_is_valid || static_cast<Count>(length) > kLengthMax || (length && !items) || !value || !cut) {
    return cudaErrorInvalidValue;
  }
  return with_format(format, cudaErrorInvalidValue, [&](auto tag) {
    using F = decltype(tag);
    if (reinterpret_cast<uintptr_t>(items) % sizeof(typename F::Bits)) return cudaErrorInvalidValue;
    const Span<F> span(static_cast<const typename F::Bits*>(items), length);
    auto* result = static_cast<typename F::Real*>(value);
    const Problem<F> problem = {
        span, count, alpha, alpha_error, static_cast<double>(k), exact != 0, mean != 0, result, cut};
    return queue_selection(problem, workspace, static_cast<cudaStream_t>(stream));
  });
}
