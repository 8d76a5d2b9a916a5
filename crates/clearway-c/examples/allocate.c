/* Allocates on a device's default stream, runs into a limit, and gives the memory back. */
#include <clearway.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ClearwayStatus status) {
    if (status != CLEARWAY_STATUS_OK) {
        fprintf(stderr, "error: %s\n", clearway_last_error());
        exit(1);
    }
}

static void show(const char *when) {
    ClearwayStats stats;
    check(clearway_stats(0, &stats, sizeof stats));
    printf("%s: %" PRIu64 " bytes allocated\n", when, stats.allocated_bytes.all.current);
}

int main(void) {
    check(clearway_start(NULL, NULL)); /* The CLEARWAY_* variables choose the backend. */
    check(clearway_set_memory_limit(0, 64 << 20));

    ClearwayStream *stream;
    check(clearway_stream_adopt(0, NULL, &stream)); /* Or a CUstream or hipStream_t of your own. */

    void *block, *too_large;
    check(clearway_alloc(stream, 1 << 20, &block));
    show("in use");

    if (clearway_alloc(stream, 128 << 20, &too_large) == CLEARWAY_STATUS_OUT_OF_MEMORY)
        printf("refused: %s\n", clearway_last_error());

    check(clearway_free(block));
    check(clearway_empty_cache(0));
    show("freed");
    check(clearway_stream_release(stream));
    return 0;
}
