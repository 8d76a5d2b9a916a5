/* The entry points of cuBLASLt or hipBLASLt. */
#include "blas.h"

#include <unistd.h>

#define LT(name) EITHER(cublasLt##name, hipblasLt##name)

enum { TRANSA = EITHER(3, 0), TRANSB = EITHER(4, 1), EPILOGUE = EITHER(7, 2), BIAS_POINTER = EITHER(8, 3) };
enum { BATCH_COUNT = EITHER(5, 0), BATCH_OFFSET = EITHER(6, 1), MAX_WORKSPACE_BYTES = 1 };
enum { REDUCTION_SCHEME_MASK = 3, ALL_SCHEMES = 7, SCHEME_COMPUTE_TYPE = 2 };
enum { HIPBLASLT_OWN_BYTES = 26 << 20, CHOSEN = 0xa160, ALGORITHMS = 4, UNUSABLE = 2 };

typedef struct { int compute, op_a, op_b; uint32_t epilogue; const void *bias; } Description;
typedef struct { uint64_t workspace_bytes; uint32_t schemes; } Preference;
typedef struct { uint64_t mark, workspace_bytes, shape, rest[EITHER(5, 0)]; } Algorithm;
typedef struct { Algorithm algorithm; size_t workspace_bytes; int state; float waves; int reserved[4]; } Heuristic;

#define CREATE(out, ...) \
    ((*(out) = malloc(sizeof **(out))) ? (**(out) = (__typeof__(**(out))){__VA_ARGS__}, OK) : ALLOC_FAILED)
/* An attribute must come in the size that the vendor gives it. */
#define ATTRIBUTE(which, field) \
    if (attribute == (which)) return bytes == sizeof(field) ? (memcpy(&(field), value, bytes), OK) : misuse(INVALID_VALUE)

static atomic_int create_status, matmul_status, version = 100;

/* Makes creating a handle, and a product, fail with these from now on. */
API void nullblas_set_lt_statuses(int create, int matmul) { create_status = create, matmul_status = matmul; }

API void nullblas_set_version(int number) { version = number; }

#ifdef NULLBLAS_HIP
API int LT(GetVersion)(Handle *handle, int *out) { return *out = version, enter(handle); }
#else
API size_t LT(GetVersion)(void) { return version; }
#endif

static void clear(void *handle) {
    usleep(2000);
    ((Handle *)handle)->is_dirty = false;
}

/* hipBLASLt clears its memory with a plain memset, which is on the default stream and returns early. */
API int LT(Create)(Handle **out) {
    TRY(create_status);
    TRY(create_handle(out, HIP ? HIPBLASLT_OWN_BYTES : 0));
    (*out)->is_dirty = HIP;
    if (HIP && launch(NULL, clear, *out)) (*out)->is_dirty = false;
    return OK;
}

API int LT(Destroy)(Handle *handle) { return destroy_handle(handle); }
API int LT(MatmulDescDestroy)(Description *description) { return free(description), OK; }
API int LT(MatrixLayoutDestroy)(Layout *layout) { return free(layout), OK; }
API int LT(MatmulPreferenceDestroy)(Preference *preference) { return free(preference), OK; }
API int LT(MatmulPreferenceCreate)(Preference **out) { return CREATE(out, 0, ALL_SCHEMES); }

API int LT(MatmulDescCreate)(Description **out, int compute, int scale) {
    if (scale != (compute == COMPUTE_64F ? R_64F : R_32F)) return misuse(INVALID_VALUE);
    return CREATE(out, compute, OP_N, OP_N, EPILOGUE_NONE, NULL);
}

API int LT(MatrixLayoutCreate)(Layout **out, int type, uint64_t rows, uint64_t columns, int64_t leading) {
    return CREATE(out, type, rows, columns, leading, 0, 1);
}

API int LT(MatmulDescSetAttribute)(Description *description, int attribute, const void *value, size_t bytes) {
    ATTRIBUTE(TRANSA, description->op_a);
    ATTRIBUTE(TRANSB, description->op_b);
    ATTRIBUTE(EPILOGUE, description->epilogue);
    ATTRIBUTE(BIAS_POINTER, description->bias);
    return misuse(INVALID_VALUE);
}

API int LT(MatrixLayoutSetAttribute)(Layout *layout, int attribute, const void *value, size_t bytes) {
    ATTRIBUTE(BATCH_COUNT, layout->batch);
    ATTRIBUTE(BATCH_OFFSET, layout->stride);
    return misuse(INVALID_VALUE);
}

API int LT(MatmulPreferenceSetAttribute)(Preference *preference, int attribute, const void *value, size_t bytes) {
    ATTRIBUTE(MAX_WORKSPACE_BYTES, preference->workspace_bytes);
    if (!HIP) { ATTRIBUTE(REDUCTION_SCHEME_MASK, preference->schemes); }
    return misuse(INVALID_VALUE);
}

static Product product_of(const Description *it, const Layout *a, const Layout *b, const Layout *c) {
    return (Product){.op_a = it->op_a, .op_b = it->op_b, .compute = it->compute, .a = *a, .b = *b, .c = *c,
                     .bias = it->bias, .epilogue = it->epilogue};
}

/* An algorithm is valid only for the product that it was suggested for. */
static uint64_t shape_of(const Product *p) {
    return p->a.rows + 1009 * (p->a.columns + 1009 * (p->b.rows + 1009 * (p->b.columns + 1009ull * p->epilogue)));
}

/* Its first algorithm takes all the workspace that it is offered, and one is marked as unusable. On HIP there
 * is none for f64. */
API int LT(MatmulAlgoGetHeuristic)(Handle *handle, Description *description, Layout *a, Layout *b, Layout *c, Layout *d,
                                   Preference *preference, int wanted, Heuristic *results, int *found) {
    TRY(enter(handle));
    Product product = product_of(description, a, b, c);
    TRY(check_product(&product));
    if (wanted < 1 || c != d) return misuse(INVALID_VALUE);
    *found = 0;
    if (HIP && c->type == R_64F) return NOT_SUPPORTED;
    counters.sums_in_16_bits += !HIP && is_16_bit(c->type) && (preference->schemes & ~SCHEME_COMPUTE_TYPE);
    for (; *found < wanted && *found < ALGORITHMS; ++*found) {
        uint64_t bytes = preference->workspace_bytes >> *found;
        Algorithm algorithm = {.mark = CHOSEN + *found, .workspace_bytes = bytes, .shape = shape_of(&product)};
        results[*found] = (Heuristic){algorithm, bytes, .state = *found == UNUSABLE ? NOT_SUPPORTED : OK};
    }
    return OK;
}

API int LT(Matmul)(Handle *handle, Description *description, const void *alpha, const void *a, Layout *a_layout,
                   const void *b, Layout *b_layout, const void *beta, const void *c, Layout *c_layout,
                   void *d, Layout *d_layout, const Algorithm *algorithm, void *workspace, size_t bytes, void *stream) {
    TRY(enter(handle));
    if (handle->is_dirty) return misuse(EXECUTION_FAILED);
    if (c != d || c_layout != d_layout || !algorithm) return misuse(INVALID_VALUE);
    uint64_t rank = algorithm->mark - CHOSEN;
    if (rank >= ALGORITHMS || rank == UNUSABLE) return misuse(INVALID_VALUE);
    if (bytes < algorithm->workspace_bytes || (bytes && !workspace) || (uintptr_t)workspace % 256)
        return misuse(INVALID_VALUE);
    TRY(matmul_status);
    Product product = product_of(description, a_layout, b_layout, c_layout);
    product.a_data = a, product.b_data = b, product.c_data = d;
    product.workspace = workspace, product.workspace_bytes = bytes;
    if (algorithm->shape != shape_of(&product)) return misuse(INVALID_VALUE);
    counters.matmuls++, counters.algorithm = rank;
    TRY(slow_down(&product, rank + 1, stream));
    return queue_product(&product, alpha, beta, stream, HIP ? handle : NULL);
}

API int LT(MatrixTransformDescCreate)(int **out, int scale) { return CREATE(out, scale); }
API int LT(MatrixTransformDescDestroy)(int *description) { return free(description), OK; }

/* Only as a plain copy. HIP's has no f64, and steps through a batch by the source's stride on both sides. */
API int LT(MatrixTransform)(Handle *handle, int *scale, const void *alpha, const void *a, Layout *from, const void *beta,
                            const void *b, Layout *b_layout, void *c, Layout *to, void *stream) {
    TRY(enter(handle));
    bool is_double = from->type == R_64F;
    if (HIP && is_double) return NOT_SUPPORTED;
    bool valid = *scale == (is_double ? R_64F : R_32F) && a && c && !b && !b_layout && from->type == to->type;
    valid &= is_double ? *(double *)alpha == 1 && *(double *)beta == 0 : *(float *)alpha == 1 && *(float *)beta == 0;
    valid &= from->rows == to->rows && from->columns == to->columns && from->batch == to->batch;
    if (!valid || from->leading < from->rows || to->leading < to->rows) return misuse(INVALID_VALUE);
    Product copy = {.a = *from, .c = *to, .a_data = a, .c_data = c};
    if (HIP) copy.c.stride = from->stride;
    counters.copies++;
    return queue_copy(&copy, stream);
}
