/* The entry points of cuBLAS or hipBLAS. */
#include "blas.h"

#include <sched.h>

#define SET_WORKSPACE EITHER(cublasSetWorkspace_v2, hipblasSetWorkspace)
#define GEMM EITHER(cublasGemmEx, hipblasGemmEx)
#define GEMM_BATCHED EITHER(cublasGemmStridedBatchedEx, hipblasGemmStridedBatchedEx)

enum { DEFAULT_ALGORITHM = EITHER(-1, 160), ROCBLAS_ARENA_BYTES = 32 << 20, NO_REDUCED_PRECISION = 16 };

API int EITHER(cublasCreate_v2, hipblasCreate)(Handle **out) { return create_handle(out, HIP ? ROCBLAS_ARENA_BYTES : 0); }
API int EITHER(cublasDestroy_v2, hipblasDestroy)(Handle *handle) { return destroy_handle(handle); }

API int EITHER(cublasSetAtomicsMode, hipblasSetAtomicsMode)(Handle *handle, int mode) {
    return mode == 0 || mode == 1 ? enter(handle) : misuse(INVALID_VALUE);
}

#ifndef NULLBLAS_HIP
API int cublasSetMathMode(Handle *handle, int mode) {
    TRY(enter(handle));
    if (mode & ~NO_REDUCED_PRECISION) return misuse(INVALID_VALUE);
    return handle->math_mode = mode, OK;
}
#endif

API int EITHER(cublasSetStream_v2, hipblasSetStream)(Handle *handle, void *stream) {
    TRY(enter(handle));
    handle->stream = stream, handle->user = pthread_self();
    if (!HIP) handle->has_workspace = false;
    sched_yield(); /* A thread that shares the handle gets its chance. */
    return OK;
}

API int SET_WORKSPACE(Handle *handle, void *workspace, size_t bytes) {
    TRY(enter(handle));
    if (!HIP && (uintptr_t)workspace % 256) return misuse(INVALID_VALUE);
    free_own_memory(handle);
    /* To rocBLAS, no memory means that it is to find its own. */
    handle->has_workspace = !HIP || (workspace && bytes);
    handle->workspace = workspace, handle->workspace_bytes = workspace ? bytes : 0;
    return OK;
}

API int GEMM_BATCHED(Handle *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
                     const void *a, int a_type, int lda, long long a_stride,
                     const void *b, int b_type, int ldb, long long b_stride, const void *beta,
                     void *c, int c_type, int ldc, long long c_stride, int batch, int compute, int algorithm) {
    TRY(enter(handle));
    if (!pthread_equal(handle->user, pthread_self())) return misuse(EXECUTION_FAILED);
    if (algorithm != DEFAULT_ALGORITHM) return misuse(INVALID_VALUE);
    bool has_workspace = handle->has_workspace;
    if (!has_workspace && (!handle->own_memory || is_capturing(handle->stream))) return misuse(ALLOC_FAILED);
    Product product = {
        op_a, op_b, compute,
        {a_type, op_a == OP_N ? m : k, op_a == OP_N ? k : m, lda, a_stride, batch},
        {b_type, op_b == OP_N ? k : n, op_b == OP_N ? n : k, ldb, b_stride, batch},
        {c_type, m, n, ldc, c_stride, batch},
        a, b, NULL, c, EPILOGUE_NONE, handle->workspace, has_workspace ? handle->workspace_bytes : 0,
    };
    counters.gemms++, counters.products_in_own_memory += !has_workspace;
    counters.sums_in_16_bits += !HIP && is_16_bit(c_type) && !(handle->math_mode & NO_REDUCED_PRECISION);
    TRY(slow_down(&product, 0, handle->stream));
    /* rocBLAS may pass a product to a hipBLASLt handle of its own, whatever the workspace. */
    return queue_product(&product, alpha, beta, handle->stream, HIP || !has_workspace ? handle : NULL);
}

API int GEMM(Handle *handle, int op_a, int op_b, int m, int n, int k, const void *alpha,
             const void *a, int a_type, int lda, const void *b, int b_type, int ldb, const void *beta,
             void *c, int c_type, int ldc, int compute, int algorithm) {
    return GEMM_BATCHED(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta,
                        c, c_type, ldc, 0, 1, compute, algorithm);
}

#ifndef NULLBLAS_HIP
API int cublasSgemm_v2(Handle *handle, int op_a, int op_b, int m, int n, int k, const float *alpha,
                       const float *a, int lda, const float *b, int ldb, const float *beta, float *c, int ldc) {
    return GEMM(handle, op_a, op_b, m, n, k, alpha, a, R_32F, lda, b, R_32F, ldb, beta,
                c, R_32F, ldc, COMPUTE_32F, DEFAULT_ALGORITHM);
}
#endif
