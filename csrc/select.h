/* The C interface of the selection. fusedloss/selection/cuda.py is its binding, and that package describes the results.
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
enum { FUSEDLOSS_TAIL, FUSEDLOSS_TRIM, FUSEDLOSS_MEDIAN };

/* `value`, or the number of that `format` at `address` on the device if the address is not null. */
typedef struct {
  double value;
  const void* address;
  int format;
} fusedloss_fraction;

/* Which ranks of each row are kept. A fraction that is out of range makes the results NaN.
 *
 * FUSEDLOSS_TAIL    The k largest items if k > 0, and otherwise the largest fraction `upper`. With `exact` the last one
 *                   has a fractional share, instead of the tail being rounded up. Without `mean` they are summed.
 * FUSEDLOSS_TRIM    All but the largest fraction `upper` and the smallest fraction `lower`.
 * FUSEDLOSS_MEDIAN  The middle item or two. */
typedef struct {
  int kind;
  fusedloss_fraction upper;
  fusedloss_fraction lower;
  int64_t k;
  int exact;
  int mean;
} fusedloss_window;

/* Whether the driver is recent enough and the library holds code for the current device. */
FUSEDLOSS_API int fusedloss_probe(void);

FUSEDLOSS_API const char* fusedloss_error_text(int status);

/* The size of the workspace that fusedloss_select_rows needs. It is 0 unless the rows are long. */
FUSEDLOSS_API int64_t fusedloss_workspace_bytes(int64_t rows, int64_t length, int format,
                                                const fusedloss_window* window);

/* How many items are sampled from each row of such a batch. Their indices go to `positions`, on the host, unless it is
 * null. With them a test can build a row that misleads the sample. */
FUSEDLOSS_API int64_t fusedloss_sample_positions(int64_t rows, int64_t length, int64_t* positions);

/* Queue the selection on `stream`. `window` is on the host, and all other pointers are to device memory.
 *
 * items      `rows` rows of `length` values, aligned to their own size. Masked items hold -inf. There are fewer than
 *            2^31 rows, and at most 2^40 items in all.
 * counts     The number of unmasked items in each row, or null if all are.
 * values     Receives for each row a double for FUSEDLOSS_FLOAT64 and a float otherwise.
 * cuts       Receives for each row low, share between, share at low, high, share at high and the weight kept.
 * workspace  Aligned to 16 bytes, with any contents. */
FUSEDLOSS_API int fusedloss_select_rows(const void* items, int64_t rows, int64_t length, int format,
                                        const double* counts, const fusedloss_window* window, void* values,
                                        double* cuts, void* workspace, void* stream);

#ifdef __cplusplus
}
#endif
