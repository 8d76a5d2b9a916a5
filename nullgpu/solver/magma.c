/* MAGMA's single-matrix LU, Cholesky and SVD.
 *
 * As in MAGMA, a routine takes no stream. It makes a blocking one, allocates device memory, waits for
 * its own work and frees that memory, which waits for the device. Pivots and `info` are on the host,
 * and so are all of the SVD's arrays.
 */
#include "dense.h"

enum { NO_TRANSPOSE = 111, LOWER = 122, SOME_VECTORS = 305 };
enum { UNSPECIFIED = -100, UNINITIALIZED = -101, DEVICE_ALLOCATION = -113, SCRATCH_BYTES = 1 << 20 };

typedef enum { GETRF, GETRS, POTRF, GESVD } Routine;

typedef struct {
    Routine routine;
    Matrix a, b, values, vt;
    int *pivots, info;
} Job;

static atomic_bool initialized, wide_integers;
static atomic_int failed_launch;

API int magma_init(void) { initialized = true; return OK; }

/* Makes the version come as 64-bit integers, as it does from an ILP64 build. */
API void nullgpu_widen_magma_integers(void) { wide_integers = true; }

API void magma_version(void *major, void *minor, void *micro) {
    if (wide_integers) *(int64_t *)major = 2, *(int64_t *)minor = 9, *(int64_t *)micro = 0;
    else *(int *)major = 2, *(int *)minor = 9, *(int *)micro = 0;
}

/* Makes the next routine's kernel launch fail with `status`. MAGMA checks no launch, so the routine
 * computes nothing, reports success, and leaves the status as the thread's last error. */
API void nullgpu_fail_magma_launch(int status) { failed_launch = status; }

static void perform(void *argument) {
    Job *job = argument;
    switch (job->routine) {
    case GETRF: job->info = dense_getrf(job->a, job->pivots); break;
    case GETRS: dense_getrs(job->a, job->pivots, job->b); break;
    case POTRF: job->info = dense_potrf(job->a); break;
    case GESVD: job->info = dense_gesvd(job->a, job->values, job->b, job->vt); break;
    }
}

static bool on_host(const void *address) {
    int ordinal;
    return classify_pointer((uintptr_t)address, &ordinal) != MEMORY_DEVICE;
}

static int run(bool valid, Job job) {
    if (!initialized) return misuse(UNINITIALIZED, "magma", "magma_init was not called");
    if (!current) return misuse(UNSPECIFIED, "magma", "no current context");
    Matrix arrays[] = {job.a, job.b, job.values, job.vt};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        if (arrays[i].width)
            valid &= well_formed(arrays[i]) && (job.routine == GESVD ? on_host(arrays[i].data) : on_device(arrays[i]));
    if (!valid || !on_host(job.pivots)) return misuse(-1, "magma", "a bad argument, or an array on the wrong side");
    DevicePtr memory;
    Stream *stream;
    if (note(cuMemAlloc_v2(&memory, SCRATCH_BYTES))) return DEVICE_ALLOCATION;
    if (!note(cuStreamCreateWithPriority(&stream, 0, 0))) {
        if (!note(atomic_exchange(&failed_launch, OK))) note(cuLaunchHostFunc(stream, perform, &job));
        note(cuStreamSynchronize(stream));
        note(cuStreamDestroy_v2(stream));
    }
    note(cuMemFree_v2(memory));
    return job.info;
}

#define ROUTINES(p, T) \
    API int magma_##p##getrf_gpu(int m, int n, T *a, int lda, int *pivots, int *info) { \
        return *info = run(true, (Job){GETRF, MATRIX(a, m, n, lda), .pivots = pivots}); \
    } \
    API int magma_##p##getrs_gpu(int op, int n, int nrhs, T *a, int lda, int *pivots, T *b, int ldb, int *info) { \
        Job job = {GETRS, MATRIX(a, n, n, lda), MATRIX(b, n, nrhs, ldb), .pivots = pivots}; \
        return *info = run(op == NO_TRANSPOSE, job); \
    } \
    API int magma_##p##potrf_gpu(int fill, int n, T *a, int lda, int *info) { \
        return *info = run(fill == LOWER, (Job){POTRF, .a = MATRIX(a, n, n, lda)}); \
    } \
    API int magma_##p##gesvd(int jobu, int jobvt, int m, int n, T *a, int lda, T *s, T *u, int ldu, T *vt, int ldvt, \
                             T *work, int lwork, int *info) { \
        int needed = 32 * (m + n); \
        if (lwork == -1) return *work = needed, *info = OK; \
        bool valid = jobu == SOME_VECTORS && jobvt == SOME_VECTORS && m >= n && lwork >= needed && on_host(work); \
        if (valid) memset(work, 0xff, lwork * sizeof *work); \
        Job job = {GESVD, MATRIX(a, m, n, lda), MATRIX(u, m, n, ldu), VECTOR(s, n), .vt = MATRIX(vt, n, n, ldvt)}; \
        return *info = run(valid, job); \
    }

ROUTINES(s, float)
ROUTINES(d, double)
