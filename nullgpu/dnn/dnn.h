/* A stand-in for cuDNN or, with NULLBLAS_HIP, for MIOpen. Its handles and its way to the driver are the
 * stand-in BLAS's. It computes small convolutions for real, and refuses what the vendor's library would.
 */
#pragma once
#include "../blas/blas.h"

#include <stddef.h>

enum { BAD_PARAM = EITHER(2000, 3), NO_SUCH_SHAPE = EITHER(3002, 6), BROKEN = EITHER(5000, 5) };
enum { FLOAT = EITHER(0, 1), HALF = EITHER(2, 0), BFLOAT16 = EITHER(9, 5) };
enum { FORWARD, BACKWARD_DATA, BACKWARD_FILTER };
enum { ALGORITHMS = 3 };

/* Sizes and strides are in the order of NCHW. */
typedef struct {
    bool is_filter;
    int type, sizes[4];
    int64_t strides[4];
} Tensor;

typedef struct {
    int padding[2], stride[2], dilation[2], groups, math;
    bool is_deterministic, rounds_to_tf32;
} Convolution;

typedef struct {
    int pass;
    Tensor x, w, y;
    Convolution convolution;
} Problem;

/* A pass writes one of the three tensors. */
typedef struct {
    const void *x, *w, *y;
    void *workspace;
    size_t workspace_bytes;
} Memory;

extern _Atomic uint64_t compiles;
extern atomic_int patch_level;

/* convolution.c. An algorithm is a number below ALGORITHMS, which each library has its own names for. */
int describe(Problem *out, int pass, const Tensor *x, const Tensor *w, const Tensor *y, const Convolution *convolution);
bool supports(const Problem *problem, int algorithm);
bool cannot_be_sized(int algorithm);
bool is_deterministic(const Problem *problem, int algorithm);
size_t workspace_bytes(const Problem *problem, int algorithm);
int queue_convolution(Handle *handle, const Problem *problem, int algorithm, Memory memory);
int new_descriptor(void *out, size_t bytes);
int free_descriptor(void *descriptor);
