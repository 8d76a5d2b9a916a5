/* The entry points of cuDNN. */
#include "dnn.h"

enum { DEFAULT_MATH = 0, TENSOR_OP_MATH = 1, FMA_MATH = 3, CROSS_CORRELATION = 1, NHWC = 1 };

/* For each pass, cuDNN's number for each of our algorithms. */
static const int NUMBERS[3][ALGORITHMS] = {{0, 2, 7}, {1, 2, 0}, {1, 2, 3}};

typedef struct {
    int algorithm, status;
    float time;
    size_t memory;
    int determinism, math, reserved[3];
} Estimate;

API size_t cudnnGetVersion(void) { return 92800 + patch_level; }
API int cudnnCreate(Handle **out) { return create_handle(out, 0); }
API int cudnnDestroy(Handle *handle) { return destroy_handle(handle); }

API int cudnnCreateFilterDescriptor(Tensor **out) {
    TRY(new_descriptor(out, sizeof **out));
    return (*out)->is_filter = true, OK;
}

API int cudnnDestroyFilterDescriptor(Tensor *filter) { return filter->is_filter ? free_descriptor(filter) : misuse(BAD_PARAM); }

static int set_tensor(Tensor *tensor, bool is_filter, int format, int type, int n, int64_t c, int64_t h, int64_t w) {
    if (tensor->is_filter != is_filter || format < 0 || format > NHWC) return misuse(BAD_PARAM);
    *tensor = format == NHWC ? (Tensor){is_filter, type, {n, c, h, w}, {h * w * c, 1, w * c, c}}
                             : (Tensor){is_filter, type, {n, c, h, w}, {c * h * w, h * w, w, 1}};
    return OK;
}

API int cudnnSetTensor4dDescriptor(Tensor *tensor, int format, int type, int n, int c, int h, int w) {
    return set_tensor(tensor, false, format, type, n, c, h, w);
}

API int cudnnSetFilter4dDescriptor(Tensor *filter, int type, int format, int k, int c, int h, int w) {
    return set_tensor(filter, true, format, type, k, c, h, w);
}

API int cudnnSetConvolution2dDescriptor(Convolution *c, int pad_h, int pad_w, int u, int v, int dilation_h,
                                        int dilation_w, int mode, int compute) {
    *c = (Convolution){{pad_h, pad_w}, {u, v}, {dilation_h, dilation_w}, c->groups, c->math, false};
    return mode == CROSS_CORRELATION && compute == FLOAT ? OK : misuse(BAD_PARAM);
}

API int cudnnSetConvolutionMathType(Convolution *convolution, int math) {
    return math >= 0 && math <= FMA_MATH ? convolution->math = math, OK : misuse(BAD_PARAM);
}

static int ours(int pass, int number) {
    for (int algorithm = 0; algorithm < ALGORITHMS; algorithm++)
        if (NUMBERS[pass][algorithm] == number) return algorithm;
    return -1;
}

/* Like the real one, it lists each algorithm for two kinds of arithmetic, whatever the descriptor's, and
 * lists those that it cannot run too. */
static int list(Handle *handle, int pass, const Tensor *x, const Tensor *w, const Tensor *y, const Convolution *c,
                int room, int *count, Estimate *estimates) {
    Problem p;
    TRY(enter(handle));
    TRY(describe(&p, pass, x, w, y, c));
    for (*count = 0; *count < room && *count < 2 * ALGORITHMS; ++*count) {
        int algorithm = ALGORITHMS - 1 - *count / 2;
        p.convolution.math = *count % 2 ? DEFAULT_MATH : TENSOR_OP_MATH;
        estimates[*count] = (Estimate){NUMBERS[pass][algorithm], supports(&p, algorithm) ? OK : NO_SUCH_SHAPE, -1,
                                       workspace_bytes(&p, algorithm), is_deterministic(&p, algorithm), p.convolution.math, {0}};
    }
    return OK;
}

static int size(Handle *handle, int pass, const Tensor *x, const Tensor *w, const Tensor *y, const Convolution *c,
                int number, size_t *bytes) {
    Problem p;
    TRY(enter(handle));
    TRY(describe(&p, pass, x, w, y, c));
    if (cannot_be_sized(ours(pass, number))) return BROKEN;
    return supports(&p, ours(pass, number)) ? *bytes = workspace_bytes(&p, ours(pass, number)), OK : NO_SUCH_SHAPE;
}

static int run(Handle *handle, int pass, const Tensor *x, const Tensor *w, const Tensor *y, const Convolution *c,
               int number, const float *alpha, const float *beta, Memory memory) {
    Problem p;
    TRY(enter(handle));
    TRY(describe(&p, pass, x, w, y, c));
    /* Other arithmetic would round single precision to TF32. */
    if (*alpha != 1 || *beta != 0 || (x->type == FLOAT && c->math != FMA_MATH)) return misuse(BAD_PARAM);
    return queue_convolution(handle, &p, ours(pass, number), memory);
}

/* `a` and `b` are the tensors that a pass reads, in cuDNN's order, and `c` is the one that it writes. */
#define PASS(Name, pass, a, b, c) \
    API int cudnnGetConvolution##Name##Algorithm_v7(Handle *handle, Tensor *a, Tensor *b, Convolution *convolution, \
                                                    Tensor *c, int room, int *count, Estimate *estimates) { \
        return list(handle, pass, x, w, y, convolution, room, count, estimates); \
    } \
    API int cudnnGetConvolution##Name##WorkspaceSize(Handle *handle, Tensor *a, Tensor *b, Convolution *convolution, \
                                                     Tensor *c, int number, size_t *bytes) { \
        return size(handle, pass, x, w, y, convolution, number, bytes); \
    } \
    API int cudnnConvolution##Name(Handle *handle, float *alpha, Tensor *a, void *a##_data, Tensor *b, void *b##_data, \
                                   Convolution *convolution, int number, void *workspace, size_t bytes, float *beta, \
                                   Tensor *c, void *c##_data) { \
        return run(handle, pass, x, w, y, convolution, number, alpha, beta, (Memory){x_data, w_data, y_data, workspace, bytes}); \
    } \
    API int cudnnFindConvolution##Name##Algorithm(void) { return misuse(BROKEN); } \
    API int cudnnFindConvolution##Name##AlgorithmEx(void) { return misuse(BROKEN); }

PASS(Forward, FORWARD, x, w, y)
PASS(BackwardData, BACKWARD_DATA, w, y, x)
PASS(BackwardFilter, BACKWARD_FILTER, x, y, w)
