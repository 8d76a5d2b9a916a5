/* A product, as two kernels that pass their sums through the workspace, like a split one on a GPU. */
#include "blas.h"

#include <math.h>
#include <sched.h>
#include <unistd.h>

typedef struct {
    Product product;
    double alpha, beta, *sums;
    bool is_captured;
    Handle *scratch_owner;
    double spare[]; /* the sums, where the workspace is too small for them */
} Job;

static double load(const void *data, int type, int64_t at) {
    if (type == R_64F) return ((const double *)data)[at];
    if (type == R_32F) return ((const float *)data)[at];
    if (type == R_16F) return ((const _Float16 *)data)[at];
    union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t *)data)[at] << 16};
    return wide.value;
}

static void store(void *data, int type, int64_t at, double value) {
    union { float value; uint32_t bits; } wide = {value};
    if (type == R_64F) ((double *)data)[at] = value;
    else if (type == R_32F) ((float *)data)[at] = value;
    else if (type == R_16F) ((_Float16 *)data)[at] = value;
    else ((uint16_t *)data)[at] = (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
}

static int64_t position(const Layout *layout, int op, int64_t batch, int64_t row, int64_t column) {
    return batch * layout->stride + (op == OP_N ? row + column * layout->leading : column + row * layout->leading);
}

static int64_t rows(const Layout *layout, int op) { return op == OP_N ? layout->rows : layout->columns; }
static int64_t columns(const Layout *layout, int op) { return op == OP_N ? layout->columns : layout->rows; }

#define EACH_ELEMENT(c) \
    for (int64_t batch = 0; batch < (c).batch; batch++) \
        for (int64_t column = 0; column < (c).columns; column++) \
            for (int64_t row = 0; row < (c).rows; row++)

static void multiply(void *argument) {
    Job *job = argument;
    const Product *p = &job->product;
    /* All of the workspace is the library's, to its last byte. */
    if (p->workspace_bytes) ((char *)p->workspace)[p->workspace_bytes - 1] = 0x5a;
    double *sum = job->sums;
    EACH_ELEMENT(p->c) {
        *sum = 0;
        for (int64_t i = 0; i < columns(&p->a, p->op_a); i++)
            *sum += load(p->a_data, p->a.type, position(&p->a, p->op_a, batch, row, i)) *
                    load(p->b_data, p->b.type, position(&p->b, p->op_b, batch, i, column));
        sum++;
    }
}

static void finish(void *argument) {
    Job *job = argument;
    const Product *p = &job->product;
    const double *sum = job->sums;
    EACH_ELEMENT(p->c) {
        int64_t at = position(&p->c, OP_N, batch, row, column);
        double x = job->alpha * *sum++ + (job->beta ? job->beta * load(p->c_data, p->c.type, at) : 0);
        if (p->epilogue & EPILOGUE_BIAS) x += load(p->bias, p->c.type, row);
        if (p->epilogue & EPILOGUE_RELU) x = fmax(x, 0);
        if (p->epilogue & EPILOGUE_GELU) x *= (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x))) / 2;
        store(p->c_data, p->c.type, at, x);
    }
    /* A graph may run its job again, so that one is never freed. */
    if (job->is_captured) return;
    if (job->scratch_owner) job->scratch_owner->pending--;
    free(job);
}

int check_product(const Product *p) {
    bool valid = (p->op_a == OP_N || p->op_a == OP_T) && (p->op_b == OP_N || p->op_b == OP_T);
    const Layout *layouts[] = {&p->a, &p->b, &p->c};
    for (int i = 0; i < 3; i++) {
        const Layout *it = layouts[i];
        valid &= it->rows > 0 && it->columns > 0 && it->leading >= it->rows;
        valid &= it->batch > 0 && it->batch == p->c.batch && it->type == p->c.type;
    }
    valid &= rows(&p->a, p->op_a) == p->c.rows && columns(&p->b, p->op_b) == p->c.columns;
    valid &= columns(&p->a, p->op_a) == rows(&p->b, p->op_b);
    valid &= p->c.type == R_32F || p->c.type == R_64F || p->c.type == R_16F || p->c.type == R_16BF;
    valid &= p->compute == (p->c.type == R_64F ? COMPUTE_64F : COMPUTE_32F);
    valid &= !(p->epilogue & EPILOGUE_BIAS) || p->bias;
    return valid ? OK : misuse(INVALID_VALUE);
}

/* With a `scratch_owner`, the kernels use that handle's own memory, which two streams must not share. */
int queue_product(const Product *p, const void *alpha, const void *beta, void *stream, Handle *scratch_owner) {
    TRY(check_product(p));
    if (!p->a_data || !p->b_data || !p->c_data) return misuse(INVALID_VALUE);
    if (scratch_owner && scratch_owner->pending && scratch_owner->own_stream != stream) return misuse(EXECUTION_FAILED);
    size_t bytes = p->c.batch * p->c.rows * p->c.columns * sizeof(double);
    bool fits = bytes <= p->workspace_bytes;
    Job *job = malloc(sizeof *job + (fits ? 0 : bytes));
    if (!job) return ALLOC_FAILED;
    int scale = p->compute == COMPUTE_64F ? R_64F : R_32F;
    *job = (Job){*p, load(alpha, scale, 0), load(beta, scale, 0), fits ? p->workspace : job->spare,
                 is_capturing(stream), scratch_owner};
    if (scratch_owner && !job->is_captured) scratch_owner->own_stream = stream, scratch_owner->pending++;
    counters.workspace_address = (uintptr_t)p->workspace, counters.workspace_bytes = p->workspace_bytes;
    TRY(launch(stream, multiply, job));
    sched_yield(); /* Another thread's kernels may come between the two. */
    return launch(stream, finish, job);
}

static void copy(void *argument) {
    Job *job = argument;
    const Product *p = &job->product;
    EACH_ELEMENT(p->c) {
        double value = load(p->a_data, p->a.type, position(&p->a, OP_N, batch, row, column));
        store(p->c_data, p->c.type, position(&p->c, OP_N, batch, row, column), value);
    }
    if (!job->is_captured) free(job);
}

int queue_copy(const Product *a_to_c, void *stream) {
    Job *job = malloc(sizeof *job);
    if (!job) return ALLOC_FAILED;
    *job = (Job){.product = *a_to_c, .is_captured = is_capturing(stream)};
    return launch(stream, copy, job);
}

static atomic_int fastest_way, other_ways_us, unaligned_us;

/* Makes products slower: those not done in the `fastest` way, which is 0 for BLAS and from 1 for Lt's
 * algorithms, and those with a size that is no multiple of 4. */
API void nullblas_set_delays(int fastest, int others, int unaligned) {
    fastest_way = fastest, other_ways_us = others, unaligned_us = unaligned;
}

static void pause_for(void *microseconds) { usleep((uintptr_t)microseconds); }

int slow_down(const Product *p, int way, void *stream) {
    uintptr_t delay = way == fastest_way ? 0 : other_ways_us;
    if ((p->a.rows | p->a.columns | p->b.rows | p->b.columns) % 4) delay += unaligned_us;
    return delay ? launch(stream, pause_for, (void *)delay) : OK;
}
