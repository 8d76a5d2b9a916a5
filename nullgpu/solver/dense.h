/* Textbook factorizations of small column-major matrices, with LAPACK's conventions. */
#pragma once
#include "../driver/nullgpu.h"

typedef struct {
    void *data;
    int rows, columns, leading;
    size_t width; /* of an element: a float's or a double's */
} Matrix;

/* An array of the type that `data` points to. */
#define MATRIX(data, rows, columns, leading) ((Matrix){(void *)(data), rows, columns, leading, sizeof *(data)})
#define VECTOR(data, length) MATRIX(data, length, 1, (length) > 1 ? (length) : 1)

static inline int least(int a, int b) { return a < b ? a : b; }

static inline bool well_formed(Matrix a) {
    return a.rows >= 0 && a.columns >= 0 && a.leading >= a.rows && a.leading >= 1;
}

static inline size_t extent(Matrix a) {
    return a.rows && a.columns ? ((size_t)a.leading * (a.columns - 1) + a.rows) * a.width : 0;
}

/* Whether all of a well-formed array is memory that the current device can use. */
static inline bool on_device(Matrix a) {
    int type;
    if (!extent(a)) return true;
    if ((uintptr_t)a.data % a.width) return false;
    return !check_range((uintptr_t)a.data, extent(a), current, &type) && type == MEMORY_DEVICE;
}

/* Those that return an int give LAPACK's `info`. */
int dense_getrf(Matrix a, int *pivots);
void dense_getrs(Matrix lu, const int *pivots, Matrix b);
int dense_potrf(Matrix a);
void dense_geqrf(Matrix a, Matrix tau);
void dense_orgqr(Matrix a, Matrix tau);
int dense_syevd(Matrix a, Matrix values);
/* It needs at least as many rows as columns, and destroys `a`. */
int dense_gesvd(Matrix a, Matrix values, Matrix u, Matrix vt);
