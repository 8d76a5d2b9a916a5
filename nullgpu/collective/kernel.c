/* Calls, groups of calls, and the kernels that they become. */
#include "nccl.h"

#include <time.h>

static _Thread_local int depth;
static _Thread_local Kernel *gathered;
static int running_on[MAX_RANKS];

static void run(void *argument);

/* A free can hold a driver call up. That must not stop the ranks on other devices, which share the lock. */
#define UNLOCKED(call) ({ pthread_mutex_unlock(&lock); int status_ = (call); pthread_mutex_lock(&lock); status_; })

static int connection(const Part *part) { return part->kind >= SEND ? part->peer : MAX_RANKS; }

/* A connection is made at its first use, once its other ends want it too, and takes device memory. */
int try_launch(Comm *comm) {
    Kernel *kernel = comm->launching;
    if (current_device() != comm->device) return misuse(INVALID_USAGE);
    for (const Part *part = kernel->part; part < kernel->part + kernel->parts; part++) {
        int at = connection(part);
        for (int i = 0; i < comm->clique->size; i++) {
            const Comm *other = comm->clique->member[i];
            if (at == MAX_RANKS ? !other->wants[at] : i == at && !other->wants[comm->rank]) return IN_PROGRESS;
        }
        if (!comm->buffer[at]) TRY(UNLOCKED(allocate(&comm->buffer[at], CONNECTION_BYTES)));
    }
    comm->queued++, counters.kernels++;
    int status = UNLOCKED(launch(kernel->stream, run, kernel));
    if (status) comm->queued--, counters.kernels--;
    return status;
}

/* The rank's first unfinished part of that kind, if its kernel is running. */
static Part *find(const Comm *comm, Kind kind, int peer) {
    Kernel *kernel = comm->error ? NULL : comm->running;
    for (int i = 0; kernel && i < kernel->parts; i++)
        if (!kernel->part[i].done && kernel->part[i].kind == kind && kernel->part[i].peer == peer) return &kernel->part[i];
    return NULL;
}

static bool fits(const Part *a, const Part *b) {
    return b && a->count == b->count && a->type == b->type && a->reduction == b->reduction;
}

static void try_transfer(const Comm *comm, Part *part) {
    Part *other = find(comm->clique->member[part->peer], part->kind == SEND ? RECEIVE : SEND, comm->rank);
    if (find(comm, part->kind, part->peer) != part || !fits(part, other)) return;
    const Part *from = part->kind == SEND ? part : other, *to = part->kind == SEND ? other : part;
    if (part->count) memmove(to->output, from->input, bytes_of(part->type, part->count));
    part->done = other->done = true;
}

/* The last rank to arrive does the work of all. */
static void try_collective(const Clique *clique, const Part *part) {
    Part *parts[MAX_RANKS];
    const char *inputs[MAX_RANKS];
    int size = clique->size;
    for (int i = 0; i < size; i++) {
        if (!fits(part, parts[i] = find(clique->member[i], part->kind, part->peer))) return;
        inputs[i] = parts[i]->input;
    }
    size_t bytes = bytes_of(part->type, part->count), pieces = part->kind == REDUCE_SCATTER ? size : 1;
    char *result = malloc(bytes * size + 1);
    if (!result) abort();
    if (part->kind == BROADCAST && bytes) memcpy(result, inputs[part->peer], bytes);
    for (int i = 0; part->kind == ALL_GATHER && bytes && i < size; i++) memcpy(result + i * bytes, inputs[i], bytes);
    if (part->kind == ALL_REDUCE || part->kind == REDUCE_SCATTER)
        reduce(result, inputs, size, part->count * pieces, part->type, part->reduction);
    for (int i = 0; i < size; i++) {
        size_t start = part->kind == REDUCE_SCATTER ? i * bytes : 0;
        if (bytes) memcpy(parts[i]->output, result + start, part->kind == ALL_GATHER ? bytes * size : bytes);
        parts[i]->done = true;
    }
    free(result);
}

static bool is_done(const Kernel *kernel) {
    for (int i = 0; i < kernel->parts; i++)
        if (!kernel->part[i].done) return false;
    return true;
}

/* Whether the running kernels of two ranks use one connection for parts that disagree. */
static bool clash(const Comm *comm, const Part *part, const Comm *other) {
    for (int i = 0; other != comm && other->running && i < other->running->parts; i++) {
        const Part *theirs = &other->running->part[i];
        if (theirs->done || part->done) continue;
        if (part->kind < SEND && theirs->kind < SEND)
            return !fits(part, theirs) || part->kind != theirs->kind || part->peer != theirs->peer;
        if (part->kind >= SEND && theirs->kind == SEND + RECEIVE - part->kind && part->peer == other->rank &&
            theirs->peer == comm->rank)
            return !fits(part, theirs);
    }
    return false;
}

static void count_mismatches(const Comm *comm, const Part *part) {
    bool has_clashed = false;
    for (int i = 0; i < comm->clique->size; i++) {
        if (comm->clique->member[i]->aborted) return;
        has_clashed = has_clashed || clash(comm, part, comm->clique->member[i]);
    }
    counters.mismatches += has_clashed;
}

/* Ends the parts that need a rank whose aborted kernel has left. */
static void take_junk(const Comm *comm, Kernel *kernel) {
    for (Part *part = kernel->part; part < kernel->part + kernel->parts; part++)
        for (int i = 0; i < comm->clique->size && !part->done; i++) {
            if (!comm->clique->member[i]->has_sent_junk || (part->kind >= SEND && part->peer != i)) continue;
            size_t bytes = bytes_of(part->type, part->count) * (part->kind == ALL_GATHER ? comm->clique->size : 1);
            if (part->output && bytes) memset(part->output, 0xee, bytes);
            part->done = true;
        }
}

/* An aborted kernel spins a little before it looks at its flag. */
static void linger(const Kernel *kernel) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_nsec += 20000000;
    end.tv_sec += end.tv_nsec / 1000000000, end.tv_nsec %= 1000000000;
    while (!is_done(kernel) && !pthread_cond_timedwait(&changed, &lock, &end)) continue;
}

static void run(void *argument) {
    Kernel *kernel = argument;
    Comm *comm = kernel->comm;
    LOCKED;
    /* The vendor orders a communicator's kernels by itself. The stand-in leaves that to its caller. */
    if (comm->running) misuse(INVALID_USAGE);
    comm->running = kernel;
    counters.overlaps += running_on[comm->device]++ > 0;
    counters.running_kernels++;
    for (Part *part = kernel->part; part < kernel->part + kernel->parts; part++) {
        count_mismatches(comm, part);
        part->kind >= SEND ? try_transfer(comm, part) : try_collective(comm->clique, part);
    }
    pthread_cond_broadcast(&changed);
    while (take_junk(comm, kernel), !is_done(kernel) && !comm->aborted) pthread_cond_wait(&changed, &lock);
    linger(kernel);
    comm->has_sent_junk = comm->has_sent_junk || !is_done(kernel);
    comm->running = NULL;
    running_on[comm->device]--, comm->queued--, counters.running_kernels--;
    pthread_cond_broadcast(&changed);
    free(kernel);
}

API int ncclGroupStart(void) { return depth++, OK; }

API int ncclGroupEnd(void) {
    if (!depth) return misuse(INVALID_USAGE);
    if (--depth || !gathered) return OK;
    Kernel *kernel = gathered;
    Comm *comm = kernel->comm;
    gathered = NULL;
    LOCKED;
    int status = enter(comm);
    if (!status && is_launching_on(comm->device)) status = misuse(INVALID_USAGE);
    if (status) return free(kernel), status;
    for (int i = 0; i < kernel->parts; i++) comm->wants[connection(&kernel->part[i])] = true;
    comm->launching = kernel;
    return begin(comm, LAUNCHING);
}

/* A group here is of one communicator and one stream. */
static int gather(Comm *comm, void *stream, Part part) {
    LOCKED;
    TRY(enter(comm));
    if (part.type < 0 || part.type >= TYPES || part.reduction < 0 || part.reduction >= REDUCTIONS || part.peer < 0 ||
        part.peer >= comm->clique->size)
        return misuse(INVALID_ARGUMENT);
    if (!gathered) {
        if (!(gathered = calloc(1, sizeof *gathered))) return SYSTEM_ERROR;
        gathered->comm = comm, gathered->stream = stream;
    }
    if (gathered->comm != comm || gathered->stream != stream || gathered->parts == 2 * MAX_RANKS)
        return misuse(INVALID_USAGE);
    return gathered->part[gathered->parts++] = part, OK;
}

static int call(Comm *comm, void *stream, Part part) {
    ncclGroupStart();
    int status = gather(comm, stream, part), ended = ncclGroupEnd();
    return status ? status : ended;
}

API int ncclAllReduce(const void *in, void *out, size_t count, int type, int reduction, Comm *comm, void *stream) {
    return call(comm, stream, (Part){ALL_REDUCE, in, out, count, type, reduction, 0, false});
}

API int ncclReduceScatter(const void *in, void *out, size_t count, int type, int reduction, Comm *comm, void *stream) {
    return call(comm, stream, (Part){REDUCE_SCATTER, in, out, count, type, reduction, 0, false});
}

API int ncclAllGather(const void *in, void *out, size_t count, int type, Comm *comm, void *stream) {
    return call(comm, stream, (Part){ALL_GATHER, in, out, count, type, 0, 0, false});
}

API int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, Comm *comm, void *stream) {
    return call(comm, stream, (Part){BROADCAST, in, out, count, type, 0, root, false});
}

API int ncclSend(const void *in, size_t count, int type, int peer, Comm *comm, void *stream) {
    return call(comm, stream, (Part){SEND, in, NULL, count, type, 0, peer, false});
}

API int ncclRecv(void *out, size_t count, int type, int peer, Comm *comm, void *stream) {
    return call(comm, stream, (Part){RECEIVE, NULL, out, count, type, 0, peer, false});
}
