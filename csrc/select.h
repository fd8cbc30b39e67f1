/* The C interface of the CVaR selection. fusedloss/selection/cuda.py is its binding.
 *
 * The library keeps no state, allocates nothing and never waits for the device. It works on the calling thread's
 * current device. A status is a cudaError_t, 0 being success. */
#pragma once

#include <stdint.h>

#define FUSEDLOSS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { FUSEDLOSS_FLOAT16, FUSEDLOSS_BFLOAT16, FUSEDLOSS_FLOAT32, FUSEDLOSS_FLOAT64 };

/* Whether the driver is recent enough and the library holds code for the current device. */
FUSEDLOSS_API int fusedloss_probe(void);

FUSEDLOSS_API const char* fusedloss_error_text(int status);

/* The size of the workspace that fusedloss_select needs. It is 0 for a short input. */
FUSEDLOSS_API int64_t fusedloss_workspace_bytes(int64_t length, int format);

/* How many items are sampled from an input of this length. Their indices go to `positions`, on the host, unless it is
 * null. With them a test can build an input that misleads the sample. */
FUSEDLOSS_API int64_t fusedloss_sample_positions(int64_t length, int64_t* positions);

/* Queue the selection on `stream`. All other pointers are to device memory.
 *
 * items        `length` values, at most 2^40, aligned to their own size. Masked items hold -inf.
 * count        The number of unmasked items, or null if all are.
 * alpha, k     The tail is k items if k > 0, and otherwise the fraction alpha of the unmasked ones.
 * alpha_error  A tail within this relative error of a whole number of items is that number.
 * exact        Give the boundary item a fractional share instead of rounding the tail up.
 * mean         Divide the tail's sum by its size.
 * value        Receives a double for FUSEDLOSS_FLOAT64 and a float otherwise.
 * cut          Receives threshold, share above, share at, tail size, count above and count of ties.
 * workspace    Aligned to 16 bytes, with any contents. */
FUSEDLOSS_API int fusedloss_select(const void* items, int64_t length, int format, const double* count, double alpha,
                                   double alpha_error, int64_t k, int exact, int mean, void* value, double* cut,
                                   void* workspace, void* stream);

#ifdef __cplusplus
}
#endif
