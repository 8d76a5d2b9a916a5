/* cuSOLVER's dense routines, or with NULLGPU_HIP those of hipSOLVER's regular API.
 *
 * They compute in the order of the handle's stream, and overwrite their workspace. Only the modes that
 * Clearway uses exist: no transpose, the lower triangle, eigenvectors, and thin singular vectors.
 */
#include "dense.h"

#ifdef NULLGPU_HIP
#define NAME(name) hipsolver##name
#define ON_HIP(...) __VA_ARGS__
enum { NO_TRANSPOSE = 111, LOWER = 122, VECTORS = 202, EXECUTION_FAILED = 5, UNSUPPORTED = 7 };
#else
#define NAME(name) cusolverDn##name
#define ON_HIP(...)
enum { NO_TRANSPOSE = 0, LOWER = 0, VECTORS = 1, EXECUTION_FAILED = 6, UNSUPPORTED = 9 };
#endif

enum { UNINITIALIZED = 1, ALLOCATION_FAILED = 2, BAD_VALUE = 3, HANDLE_MAGIC = 0x534f4c56 };
enum { HANDLE_BYTES = 1 << 20, WORKSPACE_ALIGNMENT = 256 };

typedef struct {
    uint32_t magic;
    Device *device;
    DevicePtr memory;
    Stream *stream;
    _Atomic pthread_t user; /* the last to set its stream */
} Handle;

typedef enum { GETRF, GETRS, POTRF, GEQRF, ORGQR, SYEVD, GESVD } Routine;

typedef struct {
    Routine routine;
    Matrix a, b, vector, vt, pivots, work;
    int *info;
} Job;

static int check_handle(const Handle *handle) {
    if (!handle || handle->magic != HANDLE_MAGIC) return misuse(UNINITIALIZED, "solver", "not a live handle");
    if (handle->device != current) return misuse(EXECUTION_FAILED, "solver", "the handle's device is not current");
    return current->fault ? EXECUTION_FAILED : OK;
}

API int NAME(Create)(Handle **out) {
    if (!current) return misuse(UNINITIALIZED, __func__, "no current context");
    Handle handle = {.magic = HANDLE_MAGIC, .device = current, .user = pthread_self()};
    if (cuMemAlloc_v2(&handle.memory, HANDLE_BYTES)) return ALLOCATION_FAILED;
    if (!(*out = malloc(sizeof **out))) abort();
    **out = handle;
    return OK;
}

/* It waits for the device. The record is kept, so that a later use of the handle is always caught. */
API int NAME(Destroy)(Handle *handle) {
    TRY(check_handle(handle));
    handle->magic = 0;
    return cuMemFree_v2(handle->memory) ? EXECUTION_FAILED : OK;
}

API int NAME(SetStream)(Handle *handle, Stream *stream) {
    TRY(check_handle(handle));
    Device *owner;
    if (cuStreamGetCtx(stream, &owner) || owner != current) return misuse(BAD_VALUE, __func__, "another device's stream");
    handle->stream = stream;
    handle->user = pthread_self();
    return OK;
}

/* In elements. It differs by routine and by side, so that the answer to another question will not do. */
static int needed(Routine routine, int m, int n) {
    return routine == GETRS && !HIP ? 0 : 64 * (routine + 1) + 3 * m + 2 * n;
}

#define WORK(T) VECTOR(work, lwork)

static int size(const Handle *handle, Routine routine, bool known_mode, int m, int n, int leading, int *out) {
    TRY(check_handle(handle));
    if (!known_mode) return misuse(UNSUPPORTED, "solver", "a mode that the stand-in lacks");
    if (m < 0 || n < 0 || leading < m || leading < 1) return misuse(BAD_VALUE, "solver", "a bad dimension");
    *out = needed(routine, m, n);
    return OK;
}

static void perform(void *argument) {
    Job *job = argument;
    int info = 0;
    if (job->work.data) memset(job->work.data, 0xff, extent(job->work));
    switch (job->routine) {
    case GETRF: info = dense_getrf(job->a, job->pivots.data); break;
    case GETRS: dense_getrs(job->a, job->pivots.data, job->b); break;
    case POTRF: info = dense_potrf(job->a); break;
    case GEQRF: dense_geqrf(job->a, job->vector); break;
    case ORGQR: dense_orgqr(job->a, job->vector); break;
    case SYEVD: info = dense_syevd(job->a, job->vector); break;
    case GESVD: info = dense_gesvd(job->a, job->vector, job->b, job->vt); break;
    }
    *job->info = info;
    free(job);
}

static int queue(Handle *handle, bool known_mode, Job job) {
    int least_work, capturing;
    Matrix sized = job.routine == GETRS ? job.b : job.a;
    TRY(size(handle, job.routine, known_mode, sized.rows, sized.columns, sized.leading, &least_work));
    if (!pthread_equal(handle->user, pthread_self()))
        return misuse(EXECUTION_FAILED, "solver", "the handle is shared between threads");
    if (job.work.rows < least_work || (uintptr_t)job.work.data % WORKSPACE_ALIGNMENT)
        return misuse(BAD_VALUE, "solver", "the workspace is missing, short or misaligned");
    Matrix arrays[] = {job.a, job.b, job.vector, job.vt, job.pivots, job.work, VECTOR(job.info, 1)};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        if (arrays[i].width && !(well_formed(arrays[i]) && on_device(arrays[i])))
            return misuse(BAD_VALUE, "solver", "an array is malformed, or is not the device's memory");
    if (cuStreamIsCapturing(handle->stream, &capturing)) return EXECUTION_FAILED;
    if (capturing) return misuse(UNSUPPORTED, "solver", "the stream is capturing");
    /* hipSOLVER gives up its own arena for the caller's workspace, which waits for the device. */
    if (HIP && handle->memory && cuMemFree_v2(handle->memory)) return EXECUTION_FAILED;
    if (HIP) handle->memory = 0;
    Job *queued = malloc(sizeof *queued);
    if (!queued) abort();
    *queued = job;
    if (!cuLaunchHostFunc(handle->stream, perform, queued)) return OK;
    free(queued);
    return EXECUTION_FAILED;
}

/* cuSOLVER's getrf is not told the size of its workspace, and its getrs has none. */
#ifdef NULLGPU_HIP
#define GETRF_WORK(T) WORK(T)
#define GETRS_SIZE(P, T) \
    API int NAME(P##getrs_bufferSize)(Handle *h, int op, int n, int nrhs, T *a, int lda, int *pivots, T *b, \
                                      int ldb, int *out) { \
        return (void)a, (void)pivots, (void)b, size(h, GETRS, op == NO_TRANSPOSE, n, nrhs, least(lda, ldb), out); \
    }
#define THIN (jobu == 'S' && jobvt == 'S')
#else
#define GETRF_WORK(T) VECTOR(work, needed(GETRF, m, n))
#define GETRS_SIZE(P, T)
#define THIN true
#endif

#define ROUTINES(P, T) \
    GETRS_SIZE(P, T) \
    API int NAME(P##getrf_bufferSize)(Handle *h, int m, int n, T *a, int lda, int *out) { \
        return (void)a, size(h, GETRF, true, m, n, lda, out); \
    } \
    API int NAME(P##getrf)(Handle *h, int m, int n, T *a, int lda, T *work, ON_HIP(int lwork,) int *pivots, int *info) { \
        return queue(h, true, (Job){GETRF, MATRIX(a, m, n, lda), .pivots = VECTOR(pivots, least(m, n)), \
                                    .work = GETRF_WORK(T), .info = info}); \
    } \
    API int NAME(P##getrs)(Handle *h, int op, int n, int nrhs, T *a, int lda, int *pivots, T *b, int ldb, \
                           ON_HIP(T *work, int lwork,) int *info) { \
        return queue(h, op == NO_TRANSPOSE, (Job){GETRS, MATRIX(a, n, n, lda), MATRIX(b, n, nrhs, ldb), \
                     .pivots = VECTOR(pivots, n), ON_HIP(.work = WORK(T),) .info = info}); \
    } \
    API int NAME(P##potrf_bufferSize)(Handle *h, int fill, int n, T *a, int lda, int *out) { \
        return (void)a, size(h, POTRF, fill == LOWER, n, n, lda, out); \
    } \
    API int NAME(P##potrf)(Handle *h, int fill, int n, T *a, int lda, T *work, int lwork, int *info) { \
        return queue(h, fill == LOWER, (Job){POTRF, MATRIX(a, n, n, lda), .work = WORK(T), .info = info}); \
    } \
    API int NAME(P##geqrf_bufferSize)(Handle *h, int m, int n, T *a, int lda, int *out) { \
        return (void)a, size(h, GEQRF, true, m, n, lda, out); \
    } \
    API int NAME(P##geqrf)(Handle *h, int m, int n, T *a, int lda, T *tau, T *work, int lwork, int *info) { \
        return queue(h, true, (Job){GEQRF, MATRIX(a, m, n, lda), .vector = VECTOR(tau, least(m, n)), \
                                    .work = WORK(T), .info = info}); \
    } \
    API int NAME(P##orgqr_bufferSize)(Handle *h, int m, int n, int k, T *a, int lda, T *tau, int *out) { \
        return (void)a, (void)tau, size(h, ORGQR, m >= n && n >= k, m, n, lda, out); \
    } \
    API int NAME(P##orgqr)(Handle *h, int m, int n, int k, T *a, int lda, T *tau, T *work, int lwork, int *info) { \
        return queue(h, m >= n && n >= k, (Job){ORGQR, MATRIX(a, m, n, lda), .vector = VECTOR(tau, k), \
                                                .work = WORK(T), .info = info}); \
    } \
    API int NAME(P##syevd_bufferSize)(Handle *h, int job, int fill, int n, T *a, int lda, T *w, int *out) { \
        return (void)a, (void)w, size(h, SYEVD, job == VECTORS && fill == LOWER, n, n, lda, out); \
    } \
    API int NAME(P##syevd)(Handle *h, int job, int fill, int n, T *a, int lda, T *w, T *work, int lwork, int *info) { \
        return queue(h, job == VECTORS && fill == LOWER, (Job){SYEVD, MATRIX(a, n, n, lda), .vector = VECTOR(w, n), \
                                                               .work = WORK(T), .info = info}); \
    } \
    API int NAME(P##gesvd_bufferSize)(Handle *h, ON_HIP(signed char jobu, signed char jobvt,) int m, int n, int *out) { \
        return size(h, GESVD, THIN && m >= n, m, n, m, out); \
    } \
    API int NAME(P##gesvd)(Handle *h, signed char jobu, signed char jobvt, int m, int n, T *a, int lda, T *s, T *u, \
                           int ldu, T *vt, int ldvt, T *work, int lwork, T *rwork, int *info) { \
        if (rwork && !on_device(VECTOR(rwork, n > 0 ? n - 1 : 0))) return misuse(BAD_VALUE, __func__, "a short rwork"); \
        return queue(h, jobu == 'S' && jobvt == 'S' && m >= n, \
                     (Job){GESVD, MATRIX(a, m, n, lda), MATRIX(u, m, n, ldu), VECTOR(s, n), MATRIX(vt, n, n, ldvt), \
                           .work = WORK(T), .info = info}); \
    }

ROUTINES(S, float)
ROUTINES(D, double)

typedef struct { char *from, *to; size_t count, width, from_step, to_step; } Gather;

static void gather(void *argument) {
    Gather *it = argument;
    for (size_t i = 0; i < it->count; i++) memcpy(it->to + i * it->to_step, it->from + i * it->from_step, it->width);
    free(it);
}

/* It is a function of the BLAS that the solvers are linked to. Pageable memory would make it block. */
#ifdef NULLGPU_HIP
#define GET_VECTOR rocblas_get_vector_async
#else
#define GET_VECTOR cublasGetVectorAsync
#endif
API int GET_VECTOR(int count, int width, void *from, int from_step, void *to, int to_step, Stream *stream) {
    int ordinal;
    if (!current || count < 1 || from_step < 1 || to_step < 1 || !on_device((Matrix){from, 1, count, from_step, width}) ||
        classify_pointer((uintptr_t)to, &ordinal) != MEMORY_HOST)
        return misuse(BAD_VALUE, __func__, "a malformed vector, or one that is not device or pinned memory");
    Gather *queued = malloc(sizeof *queued);
    if (!queued) abort();
    *queued = (Gather){from, to, count, width, (size_t)from_step * width, (size_t)to_step * width};
    if (!cuLaunchHostFunc(stream, gather, queued)) return OK;
    free(queued);
    return EXECUTION_FAILED;
}
