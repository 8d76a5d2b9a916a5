/* Stand-ins for cuBLAS and cuBLASLt or, with NULLBLAS_HIP, for hipBLAS and hipBLASLt, in one library.
 *
 * They compute small products for real, on a stand-in driver that holds real memory, and refuse what
 * the vendor's library would.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define API __attribute__((visibility("default")))
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

#ifdef NULLBLAS_HIP
#define EITHER(cuda, hip) hip
#else
#define EITHER(cuda, hip) cuda
#endif

enum { HIP = EITHER(false, true) };
enum { OK = 0, NOT_INITIALIZED = 1, ALLOC_FAILED = EITHER(3, 2), INVALID_VALUE = EITHER(7, 3) };
enum { EXECUTION_FAILED = EITHER(13, 5), NOT_SUPPORTED = EITHER(15, 7) };
enum { OP_N = EITHER(0, 111), OP_T = EITHER(1, 112), COMPUTE_32F = EITHER(68, 2), COMPUTE_64F = EITHER(70, 7) };
enum { R_32F = 0, R_64F = 1, R_16F = 2, R_16BF = 14 };
enum { EPILOGUE_NONE = 1, EPILOGUE_RELU = 2, EPILOGUE_BIAS = 4, EPILOGUE_GELU = 32 };

#define COUNTERS(X) X(creates) X(destroys) X(destroys_by_callers) X(misuses) X(gemms) X(matmuls) \
    X(products_in_own_memory) X(sums_in_16_bits) X(workspace_address) X(workspace_bytes) X(algorithm) X(copies)

typedef struct {
#define X(name) _Atomic uint64_t name;
    COUNTERS(X)
#undef X
} Counters;

typedef struct {
    int device;
    void *stream;
    pthread_t user;      /* the thread that set the stream */
    int math_mode;
    bool has_workspace;
    void *workspace;
    size_t workspace_bytes;
    void *own_memory;    /* device memory that the library allocated */
    void *own_stream;    /* the stream whose work used it last */
    atomic_int pending;  /* how much of that work has yet to run */
    atomic_bool is_dirty; /* whether hipBLASLt's clearing of that memory has yet to run */
} Handle;

/* Column-major matrices, as they are stored. */
typedef struct {
    int type;
    int64_t rows, columns, leading, stride;
    int32_t batch;
} Layout;

typedef struct {
    int op_a, op_b, compute;
    Layout a, b, c;
    const void *a_data, *b_data, *bias;
    void *c_data;
    uint32_t epilogue;
    void *workspace;
    size_t workspace_bytes;
} Product;

static inline bool is_16_bit(int type) { return type == R_16F || type == R_16BF; }

/* driver.c */
extern Counters counters;
int misuse(int status);
int wait_for_device(void);
int create_handle(Handle **out, size_t own_bytes);
int destroy_handle(Handle *handle);
int enter(const Handle *handle);
void free_own_memory(Handle *handle);
bool is_capturing(void *stream);
int launch(void *stream, void (*kernel)(void *), void *argument);

/* product.c */
int check_product(const Product *product);
int queue_product(const Product *product, const void *alpha, const void *beta, void *stream, Handle *scratch_owner);
int queue_copy(const Product *a_to_c, void *stream);
int slow_down(const Product *product, int way, void *stream);
