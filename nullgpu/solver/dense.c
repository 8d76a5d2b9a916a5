#include "dense.h"

enum { MAX_SWEEPS = 60 };
#define FOR(i, from, to) for (int i = (from); i < (to); i++)

static double get(Matrix a, int i, int j) {
    size_t at = i + (size_t)j * a.leading;
    return a.width == sizeof(float) ? ((float *)a.data)[at] : ((double *)a.data)[at];
}

static void set(Matrix a, int i, int j, double value) {
    size_t at = i + (size_t)j * a.leading;
    if (a.width == sizeof(float)) ((float *)a.data)[at] = value;
    else ((double *)a.data)[at] = value;
}

static void add(Matrix a, int i, int j, double value) { set(a, i, j, get(a, i, j) + value); }
static double magnitude(double x) { return x < 0 ? -x : x; }

/* Newton's method, which falls towards the root. It spares the library a link to libm. */
static double root(double x) {
    if (!(x > 0)) return x;
    for (double guess = x > 1 ? x : 1, next;; guess = next)
        if (!((next = (guess + x / guess) / 2) < guess)) return guess;
}

/* Doubles on the heap, with `diagonal` on the diagonal and zeros elsewhere. */
static Matrix scratch(int rows, int columns, double diagonal) {
    double *data = calloc((size_t)rows * columns + 1, sizeof *data);
    if (!data) abort();
    Matrix a = MATRIX(data, rows, columns, rows);
    FOR(i, 0, least(rows, columns)) set(a, i, i, diagonal);
    return a;
}

static void swap_rows(Matrix a, int p, int q) {
    FOR(j, 0, a.columns) {
        double kept = get(a, p, j);
        set(a, p, j, get(a, q, j));
        set(a, q, j, kept);
    }
}

int dense_getrf(Matrix a, int *pivots) {
    int info = 0;
    FOR(k, 0, least(a.rows, a.columns)) {
        int best = k;
        FOR(i, k, a.rows) if (magnitude(get(a, i, k)) > magnitude(get(a, best, k))) best = i;
        pivots[k] = best + 1;
        swap_rows(a, k, best);
        if (get(a, k, k) == 0) info = info ? info : k + 1;
        else FOR(i, k + 1, a.rows) {
            set(a, i, k, get(a, i, k) / get(a, k, k));
            FOR(j, k + 1, a.columns) add(a, i, j, -get(a, i, k) * get(a, k, j));
        }
    }
    return info;
}

void dense_getrs(Matrix lu, const int *pivots, Matrix b) {
    FOR(k, 0, b.rows) swap_rows(b, k, pivots[k] - 1);
    FOR(j, 0, b.columns) {
        FOR(k, 0, b.rows) FOR(i, k + 1, b.rows) add(b, i, j, -get(lu, i, k) * get(b, k, j));
        for (int k = b.rows; k--;) {
            set(b, k, j, get(b, k, j) / get(lu, k, k));
            FOR(i, 0, k) add(b, i, j, -get(lu, i, k) * get(b, k, j));
        }
    }
}

int dense_potrf(Matrix a) {
    FOR(j, 0, a.rows) FOR(i, j, a.rows) {
        double rest = get(a, i, j);
        FOR(k, 0, j) rest -= get(a, i, k) * get(a, j, k);
        if (i == j && rest <= 0) return j + 1; /* As on a GPU, a NaN passes. */
        set(a, i, j, i == j ? root(rest) : rest / get(a, j, j));
    }
    return 0;
}

/* Applies the reflector that is stored under the diagonal in column `k` to column `j` of `to`. */
static void reflect(Matrix reflectors, int k, double tau, Matrix to, int j) {
    double dot = get(to, k, j);
    FOR(i, k + 1, to.rows) dot += get(reflectors, i, k) * get(to, i, j);
    add(to, k, j, -tau * dot);
    FOR(i, k + 1, to.rows) add(to, i, j, -tau * dot * get(reflectors, i, k));
}

void dense_geqrf(Matrix a, Matrix tau) {
    FOR(k, 0, tau.rows) {
        double head = get(a, k, k), tail = 0;
        FOR(i, k + 1, a.rows) tail += get(a, i, k) * get(a, i, k);
        set(tau, k, 0, 0);
        if (tail == 0) continue;
        double beta = (head < 0 ? 1 : -1) * root(head * head + tail);
        set(tau, k, 0, (beta - head) / beta);
        set(a, k, k, beta);
        FOR(i, k + 1, a.rows) set(a, i, k, get(a, i, k) / (head - beta));
        FOR(j, k + 1, a.columns) reflect(a, k, get(tau, k, 0), a, j);
    }
}

void dense_orgqr(Matrix a, Matrix tau) {
    Matrix q = scratch(a.rows, a.columns, 1);
    for (int k = tau.rows; k--;) FOR(j, 0, a.columns) reflect(a, k, get(tau, k, 0), q, j);
    FOR(j, 0, a.columns) FOR(i, 0, a.rows) set(a, i, j, get(q, i, j));
    free(q.data);
}

static double dot(Matrix a, int p, Matrix b, int q) {
    double sum = 0;
    FOR(i, 0, a.rows) sum += get(a, i, p) * get(b, i, q);
    return sum;
}

static void rotate(Matrix a, int p, int q, double cosine, double sine) {
    FOR(i, 0, a.rows) {
        double x = get(a, i, p), y = get(a, i, q);
        set(a, i, p, cosine * x - sine * y);
        set(a, i, q, sine * x + cosine * y);
    }
}

/* Jacobi's method. It rotates the columns of `w` and `v` alike until `left`'w is diagonal and falls,
 * where `left` is one of the two. */
static int diagonalize(Matrix left, Matrix w, Matrix v) {
    double scale = 0;
    FOR(j, 0, w.columns) FOR(k, 0, w.columns) scale += magnitude(dot(left, j, w, k));
    FOR(sweep, 0, MAX_SWEEPS) {
        bool settled = true;
        FOR(p, 0, w.columns) FOR(q, p + 1, w.columns) {
            double off = dot(left, p, w, q);
            if (!(magnitude(off) <= 1e-16 * scale)) {
                double zeta = (dot(left, q, w, q) - dot(left, p, w, p)) / (2 * off);
                double tangent = (zeta < 0 ? -1 : 1) / (magnitude(zeta) + root(1 + zeta * zeta));
                double cosine = 1 / root(1 + tangent * tangent);
                rotate(w, p, q, cosine, cosine * tangent), rotate(v, p, q, cosine, cosine * tangent);
                settled = false;
            }
            if (dot(left, p, w, p) < dot(left, q, w, q)) rotate(w, p, q, 0, 1), rotate(v, p, q, 0, 1), settled = false;
        }
        if (settled) return 0;
    }
    return 1;
}

int dense_syevd(Matrix a, Matrix values) {
    int n = a.rows;
    Matrix w = scratch(n, n, 0), v = scratch(n, n, 1);
    FOR(j, 0, n) FOR(i, j, n) set(w, i, j, get(a, i, j)), set(w, j, i, get(a, i, j));
    int info = diagonalize(v, w, v);
    FOR(j, 0, n) {
        set(values, n - 1 - j, 0, dot(v, j, w, j));
        FOR(i, 0, n) set(a, i, n - 1 - j, get(v, i, j));
    }
    free(w.data), free(v.data);
    return info;
}

int dense_gesvd(Matrix a, Matrix values, Matrix u, Matrix vt) {
    int n = a.columns;
    Matrix w = scratch(a.rows, n, 0), v = scratch(n, n, 1), tau = scratch(n, 1, 0);
    FOR(j, 0, n) FOR(i, 0, a.rows) set(w, i, j, get(a, i, j)), set(a, i, j, __builtin_nan(""));
    int info = diagonalize(w, w, v);
    /* The columns are orthogonal, so R is diagonal. Q has a column even for a value of zero. */
    dense_geqrf(w, tau);
    FOR(j, 0, n) {
        set(values, j, 0, magnitude(get(w, j, j)));
        FOR(i, 0, n) set(vt, j, i, (get(w, j, j) < 0 ? -1 : 1) * get(v, i, j));
    }
    dense_orgqr(w, tau);
    FOR(j, 0, n) FOR(i, 0, a.rows) set(u, i, j, get(w, i, j));
    free(w.data), free(v.data), free(tau.data);
    return info;
}
