/* The entry points of MIOpen. */
#include "dnn.h"

enum { OWN_BYTES = 26 << 20, FIRST_ID = 84, ATTRIBUTE_DETERMINISTIC = 1, ATTRIBUTE_MATH_TYPE = 3, PEDANTIC = 1 };

/* MIOpen's family for each of our algorithms. */
static const int FAMILIES[ALGORITHMS] = {1, 0, 3};

typedef struct {
    float time;
    size_t workspace_size;
    uint64_t id;
    int algorithm;
} Solution;

typedef struct Kernel {
    struct Kernel *next;
    Problem problem;
    int algorithm;
} Kernel;

/* What miopenCreate gives. It starts with a copy of the plain handle, so it can be used as one. */
typedef struct {
    Handle plain;
    bool has_allocator;
    Kernel *kernels;
} Session;

API int miopenGetVersion(size_t *major, size_t *minor, size_t *patch) { return *major = 3, *minor = 5, *patch = patch_level, OK; }

API int miopenCreate(Session **out) {
    Handle *plain;
    TRY(create_handle(&plain, OWN_BYTES));
    if (!(*out = realloc(plain, sizeof **out))) return BROKEN;
    return (*out)->has_allocator = false, (*out)->kernels = NULL, OK;
}

API int miopenDestroy(Session *session) {
    for (Kernel *kernel; (kernel = session->kernels); free(kernel)) session->kernels = kernel->next;
    return destroy_handle(&session->plain);
}

API int miopenSetAllocator(Session *session, void *allocate, void *release, void *context) {
    (void)context;
    return session->has_allocator = allocate && release, enter(&session->plain);
}

API int miopenSet4dTensorDescriptorEx(Tensor *tensor, int type, int n, int c, int h, int w, int n_stride,
                                      int c_stride, int h_stride, int w_stride) {
    return *tensor = (Tensor){false, type, {n, c, h, w}, {n_stride, c_stride, h_stride, w_stride}}, OK;
}

/* At patch level 0 it plays a release that has neither TF32 nor the attribute. Otherwise TF32 is the default. */
static bool has_tf32(void) { return patch_level > 0; }

/* Like the real one, it resets the groups and the attributes. */
API int miopenInitConvolutionDescriptor(Convolution *c, int mode, int pad_h, int pad_w, int stride_h, int stride_w,
                                        int dilation_h, int dilation_w) {
    *c = (Convolution){{pad_h, pad_w}, {stride_h, stride_w}, {dilation_h, dilation_w}, 1, 0, false, has_tf32()};
    return mode == 0 ? OK : misuse(BAD_PARAM);
}

API int miopenSetConvolutionAttribute(Convolution *convolution, int attribute, int value) {
    if (attribute == ATTRIBUTE_MATH_TYPE) return has_tf32() ? convolution->rounds_to_tf32 = value != PEDANTIC, OK : BAD_PARAM;
    convolution->is_deterministic = value;
    return attribute == ATTRIBUTE_DETERMINISTIC && (value == 0 || value == 1) ? OK : misuse(BAD_PARAM);
}

static bool applies(const Problem *p, uint64_t id) {
    int algorithm = id - FIRST_ID;
    return id - FIRST_ID < ALGORITHMS && supports(p, algorithm) &&
           (!p->convolution.is_deterministic || is_deterministic(p, algorithm));
}

/* The sizes in its database are out of date, as real ones can be. */
static int list(const Problem *p, size_t room, size_t *count, Solution *solutions) {
    *count = 0;
    for (int algorithm = ALGORITHMS - 1; algorithm >= 0 && *count < room; algorithm--) {
        if (!applies(p, FIRST_ID + algorithm)) continue;
        if (solutions) solutions[*count] = (Solution){-1, workspace_bytes(p, algorithm) / 2, FIRST_ID + algorithm, FAMILIES[algorithm]};
        ++*count;
    }
    return *count ? OK : NO_SUCH_SHAPE;
}

static bool same_tensor(const Tensor *a, const Tensor *b) {
    return a->type == b->type && !memcmp(a->sizes, b->sizes, sizeof a->sizes) && !memcmp(a->strides, b->strides, sizeof a->strides);
}

static bool is_compiled(const Session *session, const Problem *p, uint64_t id) {
    for (const Kernel *it = session->kernels; it; it = it->next) {
        const Problem *q = &it->problem;
        if (it->algorithm == (int)(id - FIRST_ID) && q->pass == p->pass && same_tensor(&q->x, &p->x) &&
            same_tensor(&q->w, &p->w) && !memcmp(&q->convolution, &p->convolution, offsetof(Convolution, math)))
            return true;
    }
    return false;
}

/* Loading the module waits for the device, and the kernel is this handle's alone. */
static int compile(Session *session, const Problem *p, uint64_t id) {
    if (!applies(p, id)) return misuse(BAD_PARAM);
    if (is_compiled(session, p, id)) return OK;
    Kernel *kernel = wait_for_device() ? NULL : malloc(sizeof *kernel);
    if (!kernel) return BROKEN;
    *kernel = (Kernel){session->kernels, *p, id - FIRST_ID};
    compiles++;
    return session->kernels = kernel, OK;
}

/* The real one would compile unseen here, could use its own allocator, and could round to TF32. */
static int run(Session *session, const Problem *p, uint64_t id, Memory memory) {
    if (!applies(p, id) || !is_compiled(session, p, id) || !session->has_allocator) return misuse(BAD_PARAM);
    if (p->x.type == FLOAT && p->convolution.rounds_to_tf32) return misuse(BAD_PARAM);
    return queue_convolution(&session->plain, p, id - FIRST_ID, memory);
}

#define BEGIN(pass) Problem p; TRY(enter(&session->plain)); TRY(describe(&p, pass, x, w, y, convolution))

/* `a` and `b` are the tensors that a pass reads, in MIOpen's order, and `c` is the one that it writes. */
#define PASS(Name, pass, a, b, c) \
    API int miopenConvolution##Name##GetSolutionCount(Session *session, Tensor *a, Tensor *b, Convolution *convolution, \
                                                      Tensor *c, size_t *count) { \
        BEGIN(pass); \
        return list(&p, SIZE_MAX, count, NULL); \
    } \
    API int miopenConvolution##Name##GetSolution(Session *session, Tensor *a, Tensor *b, Convolution *convolution, \
                                                 Tensor *c, size_t room, size_t *count, Solution *solutions) { \
        BEGIN(pass); \
        return room && solutions ? list(&p, room, count, solutions) : misuse(BAD_PARAM); \
    } \
    API int miopenConvolution##Name##GetSolutionWorkspaceSize(Session *session, Tensor *a, Tensor *b, \
                                                              Convolution *convolution, Tensor *c, uint64_t id, size_t *bytes) { \
        BEGIN(pass); \
        if (applies(&p, id) && cannot_be_sized(id - FIRST_ID)) return BROKEN; \
        return applies(&p, id) ? *bytes = workspace_bytes(&p, id - FIRST_ID), OK : misuse(BAD_PARAM); \
    } \
    API int miopenConvolution##Name##CompileSolution(Session *session, Tensor *a, Tensor *b, Convolution *convolution, \
                                                     Tensor *c, uint64_t id) { \
        BEGIN(pass); \
        return compile(session, &p, id); \
    } \
    API int miopenConvolution##Name##Immediate(Session *session, Tensor *a, void *a##_data, Tensor *b, void *b##_data, \
                                               Convolution *convolution, Tensor *c, void *c##_data, void *workspace, \
                                               size_t bytes, uint64_t id) { \
        BEGIN(pass); \
        return run(session, &p, id, (Memory){x_data, w_data, y_data, workspace, bytes}); \
    } \
    API int miopenFindConvolution##Name##Algorithm(void) { return misuse(BROKEN); }

PASS(Forward, FORWARD, w, x, y)
PASS(BackwardData, BACKWARD_DATA, y, w, x)
PASS(BackwardWeights, BACKWARD_FILTER, y, x, w)

API int miopenFindSolutions(void) { return misuse(BROKEN); }
