/* MPI two-sided communication, in a ring: each way to send and to match, on both sides of a rendezvous. */
#include "check.h"

#include <mpi.h>
#include <stdint.h>

#define WORLD MPI_COMM_WORLD
#define WORD MPI_INT64_T

enum { MOST = 1 << 17, STREAM = 200 };

static const int lengths[] = {0, 1, 31, 1025, 8193, MOST};
static int rank, ranks, left, right, salt;
static int64_t sent[MOST], received[MOST + 1];

static int64_t pattern(int from, int word) { return (int64_t)salt << 40 | (int64_t)from << 32 | word; }

/* The left neighbour's words came, and nothing after them. */
static void expect(const MPI_Status *status, int length) {
    int count;
    MPI_Get_count(status, WORD, &count);
    CHECK(count == length && status->MPI_SOURCE == left && status->MPI_TAG == salt);
    for (int word = 0; word < length; word++) CHECK(received[word] == pattern(left, word));
    CHECK(received[length] == 0);
}

static void posted_first(int length) {
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(received, MOST, WORD, MPI_ANY_SOURCE, salt, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Send(sent, length, WORD, right, salt, WORLD);
    MPI_Wait(&request, &status);
    expect(&status, length);
}

static int is_preloaded(void) { return getenv("LD_PRELOAD") && *getenv("LD_PRELOAD"); }

static void arrived_first(int length) {
    MPI_Request request;
    MPI_Status status;
    /* On UCX, MPICH 5.0.2 hangs here with any source. */
    const int source = is_preloaded() ? MPI_ANY_SOURCE : left;
    MPI_Isend(sent, length, WORD, right, salt, WORLD, &request);
    MPI_Probe(left, salt, WORLD, &status);
    MPI_Recv(received, MOST, WORD, source, length % 2 ? salt : MPI_ANY_TAG, WORLD, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(&status, length);
}

static void probed_and_claimed(int length) {
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    int count, found;
    MPI_Isend(sent, length, WORD, right, salt, WORLD, &request);
    MPI_Probe(left, MPI_ANY_TAG, WORLD, &status);
    MPI_Get_count(&status, WORD, &count);
    CHECK(count == length);
    MPI_Mprobe(left, salt, WORLD, &message, &status);
    MPI_Iprobe(left, salt, WORLD, &found, &status);
    CHECK(!found);
    MPI_Mrecv(received, length, WORD, &message, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(&status, length);
}

static void synchronous(int length) {
    MPI_Request request;
    MPI_Status status;
    int done;
    MPI_Issend(sent, length, WORD, right, salt, WORLD, &request);
    MPI_Probe(left, salt, WORLD, &status);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(received, length, WORD, left, salt, WORLD, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(&status, length);
}

/* Every second word goes to every third place. */
static void strided(int length) {
    MPI_Datatype from, into;
    const int count = length / 3;
    MPI_Type_vector(count, 1, 2, WORD, &from);
    MPI_Type_vector(count, 1, 3, WORD, &into);
    MPI_Type_commit(&from);
    MPI_Type_commit(&into);
    MPI_Sendrecv(sent, 1, from, right, salt, received, 1, into, left, salt, WORLD, MPI_STATUS_IGNORE);
    for (int word = 0; word < 3 * count; word++) CHECK(received[word] == (word % 3 ? 0 : pattern(left, word / 3 * 2)));
    MPI_Type_free(&from);
    MPI_Type_free(&into);
}

static void truncated(int length) {
    MPI_Request request;
    int class;
    MPI_Isend(sent, length, WORD, right, salt, WORLD, &request);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Recv(received, length / 2, WORD, left, salt, WORLD, MPI_STATUS_IGNORE), &class);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    CHECK(class == (length ? MPI_ERR_TRUNCATE : MPI_SUCCESS) && received[length / 2] == 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void cancelled(int length) {
    MPI_Request request;
    MPI_Status status;
    int is_cancelled;
    MPI_Irecv(received, length, WORD, left, salt, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
    posted_first(length);
}

/* Single words follow the first message, and none overtakes it or another. */
static void in_order(int length) {
    MPI_Request requests[1 + STREAM];
    MPI_Status status;
    MPI_Isend(sent, length, WORD, right, salt, WORLD, &requests[STREAM]);
    for (int i = 0; i < STREAM; i++) MPI_Isend(sent + i, 1, WORD, right, salt, WORLD, &requests[i]);
    MPI_Recv(received, MOST, WORD, left, MPI_ANY_TAG, WORLD, &status);
    expect(&status, length);
    for (int i = 0; i < STREAM; i++) {
        MPI_Recv(received, 1, WORD, left, salt, WORLD, &status);
        CHECK(received[0] == pattern(left, i));
    }
    MPI_Waitall(1 + STREAM, requests, MPI_STATUSES_IGNORE);
}

static void reduced(int length) {
    MPI_Allreduce(sent, received, length, WORD, MPI_MAX, WORLD);
    for (int word = 0; word < length; word++) CHECK(received[word] == pattern(ranks - 1, word));
}

int main(int argc, char **argv) {
    void (*steps[])(int) = {
        posted_first, arrived_first, probed_and_claimed, synchronous, strided, truncated, cancelled, in_order, reduced};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
        for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
            salt++;
            for (int word = 0; word < MOST; word++) sent[word] = pattern(rank, word);
            memset(received, 0, sizeof received);
            steps[step](lengths[i]);
            MPI_Barrier(WORLD);
        }
    }
    if (is_preloaded()) check_library();
    printf("rank %d passed\n", rank);
    fflush(stdout);
    return MPI_Finalize();
}
