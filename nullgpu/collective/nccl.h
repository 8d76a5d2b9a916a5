/* A stand-in for NCCL or, with NULLCCL_HIP, for RCCL, among the threads of one process.
 *
 * It works on a stand-in driver that holds real memory. A collective is a host function that blocks until
 * every rank runs its part, and so for ever if they differ. What the vendor forbids is counted as a misuse.
 * As the vendor's does, an aborted kernel only stops waiting: it still sends, and the ranks that it leaves end with junk.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define API __attribute__((visibility("default")))
#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

enum { OK, DEVICE_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, TYPES };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, REDUCTIONS };
enum { MAX_RANKS = 16, CONNECTION_BYTES = 4 << 20 };

/* `overlaps` counts kernels that began while another communicator's was running on their device.
 * `mismatches` counts kernels that met one of another shape, where the vendor's could overrun a buffer.
 * `stranded_jobs` counts those whose thread ended, or turned to another communicator, before they were retired. */
#define COUNTERS(X) X(misuses) X(communicators) X(destroys) X(destroys_by_callers) X(aborts) X(kernels) \
    X(running_kernels) X(overlaps) X(mismatches) X(stranded_jobs) X(begun_destroys)

typedef struct {
#define X(name) _Atomic uint64_t name;
    COUNTERS(X)
#undef X
} Counters;

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, SEND, RECEIVE } Kind;

typedef struct {
    Kind kind;
    const char *input;
    char *output;
    size_t count;
    int type, reduction, peer;
    bool done;
} Part;

/* What one call, or one group of calls, puts on a stream. */
typedef struct {
    struct Comm *comm;
    void *stream;
    int parts;
    Part part[2 * MAX_RANKS];
} Kernel;

/* What the ranks of a communicator share. */
typedef struct Clique {
    struct Clique *next;
    char id[128];
    int size, joined;
    struct Comm *member[MAX_RANKS];
} Clique;

typedef enum { READY, JOINING, SPLITTING, LAUNCHING, FINALIZING, FINALIZED, GONE } Stage;

/* It is never freed, so that a later use is always caught. */
typedef struct Comm {
    Clique *clique;
    int rank, device, error;
    bool blocking, aborted;
    bool has_sent_junk;            /* whether a kernel has left before it was done */
    Stage stage;
    int polls;                     /* since the stage began */
    const void *job_owner;         /* the thread whose storage holds its latest job, until that is retired */
    Kernel *launching, *running;
    int queued;                    /* kernels on a stream */
    bool wants[MAX_RANKS + 1];     /* a connection to each peer, and last the one for collectives */
    void *buffer[MAX_RANKS + 1];
    int splits;
    struct { int color, key; bool blocking; } split[64];
    struct Comm **child;
} Comm;

static inline void unlock_(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define LOCKED pthread_mutex_t *held_ __attribute__((cleanup(unlock_))) = (pthread_mutex_lock(&lock), &lock)

/* driver.c */
extern Counters counters;
int misuse(int status);
int current_device(void);
int allocate(void **out, size_t bytes);
void release(void *memory);
int launch(void *stream, void (*kernel)(void *), void *argument);

/* communicator.c */
extern pthread_mutex_t lock;
extern pthread_cond_t changed;
int enter(Comm *comm);
int begin(Comm *comm, Stage stage);
bool is_launching_on(int device);

/* kernel.c */
int try_launch(Comm *comm);

/* arithmetic.c */
size_t bytes_of(int type, size_t count);
void reduce(char *output, const char *const *inputs, int ranks, size_t count, int type, int reduction);
