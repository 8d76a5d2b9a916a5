/* A pass, as two kernels that hand their sums over through the workspace, and what both libraries have alike. */
#include "dnn.h"

#include <sched.h>
#include <unistd.h>

_Atomic uint64_t compiles;
atomic_int patch_level = 1;
static _Atomic uint64_t extra_bytes[ALGORITHMS];
static atomic_bool is_stuck;
static _Atomic uint64_t runs, descriptors;
static atomic_int missing, failing;

API uint64_t nulldnn_counter(const char *name) {
    uint64_t nullblas_counter(const char *);
    if (!strcmp(name, "runs")) return runs;
    if (!strcmp(name, "compiles")) return compiles;
    return strcmp(name, "live_descriptors") ? nullblas_counter(name) : descriptors;
}

/* From now on the algorithms whose bits are in `absent` are not offered, and those in `broken` fail to launch. */
API void nulldnn_set_faults(int absent, int broken) {
    missing = absent;
    failing = broken;
}

/* From now on the algorithm needs this much more workspace, of which it touches only the last byte. */
API void nulldnn_set_extra_workspace(int algorithm, uint64_t bytes) { extra_bytes[algorithm] = bytes; }

/* While this is set, no pass ends. */
API void nulldnn_set_stuck(bool stuck) { is_stuck = stuck; }

API void nulldnn_set_patch_level(int level) { patch_level = level; }

int new_descriptor(void *out, size_t bytes) {
    descriptors++;
    return (*(void **)out = calloc(1, bytes)) ? OK : BROKEN;
}

int free_descriptor(void *descriptor) {
    descriptors--;
    return free(descriptor), OK;
}

API const char *EITHER(cudnnGetErrorString, miopenGetErrorString)(int status) {
    return status == BROKEN ? EITHER("CUDNN_STATUS_EXECUTION_FAILED", "miopenStatusInternalError") : "a status";
}

API int EITHER(cudnnCreateTensorDescriptor, miopenCreateTensorDescriptor)(Tensor **out) {
    return new_descriptor(out, sizeof **out);
}

API int EITHER(cudnnCreateConvolutionDescriptor, miopenCreateConvolutionDescriptor)(Convolution **out) {
    TRY(new_descriptor(out, sizeof **out));
    return (*out)->groups = 1, OK;
}

API int EITHER(cudnnDestroyTensorDescriptor, miopenDestroyTensorDescriptor)(Tensor *tensor) {
    return tensor->is_filter ? misuse(BAD_PARAM) : free_descriptor(tensor);
}

API int EITHER(cudnnDestroyConvolutionDescriptor, miopenDestroyConvolutionDescriptor)(Convolution *convolution) {
    return free_descriptor(convolution);
}

API int EITHER(cudnnSetConvolutionGroupCount, miopenSetConvolutionGroupCount)(Convolution *convolution, int groups) {
    return groups > 0 ? convolution->groups = groups, OK : misuse(BAD_PARAM);
}

API int EITHER(cudnnSetStream, miopenSetStream)(Handle *handle, void *stream) {
    TRY(enter(handle));
    handle->stream = stream, handle->user = pthread_self();
    sched_yield(); /* A thread that shares the handle gets its chance. */
    return OK;
}

int describe(Problem *out, int pass, const Tensor *x, const Tensor *w, const Tensor *y, const Convolution *c) {
    bool valid = x->type == w->type && x->type == y->type && !x->is_filter && !y->is_filter && w->is_filter == !HIP;
    valid &= x->type == FLOAT || x->type == HALF || x->type == BFLOAT16;
    valid &= x->sizes[0] == y->sizes[0] && x->sizes[1] == w->sizes[1] * c->groups;
    valid &= y->sizes[1] == w->sizes[0] && w->sizes[0] % c->groups == 0;
    for (int i = 0; i < 4; i++) valid &= x->sizes[i] > 0 && w->sizes[i] > 0 && y->sizes[i] > 0;
    for (int i = 0; i < 2; i++) {
        int room = x->sizes[i + 2] + 2 * c->padding[i] - (w->sizes[i + 2] - 1) * c->dilation[i] - 1;
        valid &= c->stride[i] > 0 && c->dilation[i] > 0 && room >= 0 && y->sizes[i + 2] == room / c->stride[i] + 1;
    }
    memset(out, 0, sizeof *out);
    out->pass = pass, out->x = *x, out->w = *w, out->y = *y, out->convolution = *c;
    return valid ? OK : misuse(BAD_PARAM);
}

static const Tensor *result(const Problem *p) { return p->pass == FORWARD ? &p->y : p->pass == BACKWARD_DATA ? &p->x : &p->w; }
static int64_t elements(const Tensor *t) { return (int64_t)t->sizes[0] * t->sizes[1] * t->sizes[2] * t->sizes[3]; }

/* The last is like a Winograd algorithm: it needs the most memory, and takes no stride. */
bool supports(const Problem *p, int algorithm) {
    bool is_strided = p->convolution.stride[0] > 1 || p->convolution.stride[1] > 1;
    return algorithm >= 0 && !(missing >> algorithm & 1) && !(algorithm == 2 && is_strided);
}

bool cannot_be_sized(int algorithm) { return failing >> (ALGORITHMS + algorithm) & 1; }

bool is_deterministic(const Problem *p, int algorithm) { return p->pass == FORWARD || algorithm != 2; }

static size_t used_bytes(const Problem *p, int algorithm) {
    return algorithm * (elements(result(p)) * sizeof(double) + 256 * p->convolution.math);
}

size_t workspace_bytes(const Problem *p, int algorithm) { return used_bytes(p, algorithm) + extra_bytes[algorithm]; }

typedef struct {
    Problem problem;
    Memory memory;
    size_t used_bytes;
    double *sums;
    bool is_captured;
    Handle *handle;
    double spare[]; /* the sums of the algorithm that has no workspace */
} Job;

static double load(const void *data, int type, int64_t at) {
    if (type == FLOAT) return ((const float *)data)[at];
    if (type == HALF) return ((const _Float16 *)data)[at];
    union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t *)data)[at] << 16};
    return wide.value;
}

static int64_t place(const Tensor *t, int n, int c, int h, int w) {
    return n * t->strides[0] + c * t->strides[1] + h * t->strides[2] + w * t->strides[3];
}

#define EACH(index, count) for (int index = 0; index < (count); index++)

static void sum(void *argument) {
    Job *job = argument;
    const Problem *p = &job->problem;
    const Convolution *v = &p->convolution;
    const Memory *m = &job->memory;
    /* All of the workspace is the library's, to its last byte. */
    if (m->workspace_bytes) ((char *)memset(m->workspace, 0x5a, job->used_bytes))[m->workspace_bytes - 1] = 0x5a;
    while (is_stuck) usleep(1000);
    memset(job->sums, 0, elements(result(p)) * sizeof(double));
    EACH(n, p->y.sizes[0]) EACH(k, p->y.sizes[1]) EACH(row, p->y.sizes[2]) EACH(column, p->y.sizes[3])
    EACH(r, p->w.sizes[2]) EACH(s, p->w.sizes[3]) {
        int h = row * v->stride[0] + r * v->dilation[0] - v->padding[0];
        int w = column * v->stride[1] + s * v->dilation[1] - v->padding[1];
        if (h < 0 || h >= p->x.sizes[2] || w < 0 || w >= p->x.sizes[3]) continue;
        int first = k / (p->y.sizes[1] / v->groups) * p->w.sizes[1], type = p->x.type;
        EACH(c, p->w.sizes[1]) {
            int64_t x = place(&p->x, n, first + c, h, w), f = place(&p->w, k, c, r, s), y = place(&p->y, n, k, row, column);
            if (p->pass == FORWARD) job->sums[y] += load(m->x, type, x) * load(m->w, type, f);
            else if (p->pass == BACKWARD_DATA) job->sums[x] += load(m->y, type, y) * load(m->w, type, f);
            else job->sums[f] += load(m->x, type, x) * load(m->y, type, y);
        }
    }
}

static void finish(void *argument) {
    Job *job = argument;
    const Problem *p = &job->problem;
    void *data = (void *)(p->pass == FORWARD ? job->memory.y : p->pass == BACKWARD_DATA ? job->memory.x : job->memory.w);
    EACH(at, elements(result(p))) {
        union { float value; uint32_t bits; } wide = {job->sums[at]};
        if (p->x.type == FLOAT) ((float *)data)[at] = wide.value;
        else if (p->x.type == HALF) ((_Float16 *)data)[at] = wide.value;
        else ((uint16_t *)data)[at] = (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
    }
    /* A graph may run its job again, so that one is never freed. */
    if (job->is_captured) return;
    job->handle->pending--;
    free(job);
}

int queue_convolution(Handle *handle, const Problem *p, int algorithm, Memory memory) {
    if (!pthread_equal(handle->user, pthread_self())) return misuse(BROKEN);
    if (!supports(p, algorithm)) return misuse(NO_SUCH_SHAPE);
    if (!memory.x || !memory.w || !memory.y || memory.workspace_bytes < workspace_bytes(p, algorithm)) return misuse(BAD_PARAM);
    if ((memory.workspace_bytes && !memory.workspace) || (uintptr_t)memory.workspace % 16) return misuse(BAD_PARAM);
    /* MIOpen's handle has rocBLAS and hipBLASLt handles, whose memory two streams must not share. */
    if (HIP && handle->pending && handle->own_stream != handle->stream) return misuse(BROKEN);
    if (failing >> algorithm & 1) return BROKEN;
    Job *job = malloc(sizeof *job + (algorithm ? 0 : elements(result(p)) * sizeof(double)));
    if (!job) return BROKEN;
    *job = (Job){*p, memory, used_bytes(p, algorithm), algorithm ? memory.workspace : job->spare, is_capturing(handle->stream), handle};
    if (!job->is_captured) handle->own_stream = handle->stream, handle->pending++;
    runs++;
    if (launch(handle->stream, sum, job)) return BROKEN;
    sched_yield(); /* Another thread's kernels may come between the two. */
    return launch(handle->stream, finish, job) ? BROKEN : OK;
}
