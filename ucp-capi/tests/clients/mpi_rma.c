/* MPI one-sided communication: each kind of window under each kind of synchronisation, in a ring. */
#include "check.h"

#include <mpi.h>
#include <stdint.h>

/* A window holds DATA words, and then these. Half a mebibyte takes the paths for large transfers. */
enum { DATA = 1 << 16, COUNTER = DATA, TICKET, GUARDED, WINNER, WORDS };
enum { ROUNDS = 50, MAX_RANKS = 64 };

static enum { ALLOCATED, CREATED, DYNAMIC } flavour;
static int rank, ranks, left, right;
static MPI_Win window;
static int64_t *mine, local[DATA];
/* Where each rank's words start in the window. */
static MPI_Aint starts[MAX_RANKS];

static MPI_Aint at(int target, int word) { return starts[target] + word * sizeof(int64_t); }

static int64_t pattern(int from, int salt, int word) { return (int64_t)salt << 40 | (int64_t)from << 32 | word; }

static void fill(int salt) {
    for (int word = 0; word < DATA; word++) local[word] = pattern(rank, salt, word);
}

static void expect(const int64_t *words, int from, int salt) {
    for (int word = 0; word < DATA; word++) CHECK(words[word] == pattern(from, salt, word));
}

static void put_right(void) {
    MPI_Put(local, DATA, MPI_INT64_T, right, at(right, 0), DATA, MPI_INT64_T, window);
}

static void open_window(void) {
    MPI_Aint bytes = WORDS * sizeof(int64_t), start = 0;
    if (flavour == ALLOCATED) {
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &mine, &window);
    } else if (flavour == CREATED) {
        MPI_Win_create(mine = malloc(bytes), bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    } else {
        MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
        MPI_Win_attach(window, mine = malloc(bytes), bytes);
        MPI_Get_address(mine, &start);
    }
    memset(mine, 0, bytes);
    MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, MPI_COMM_WORLD);
}

static void close_window(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (flavour == DYNAMIC) MPI_Win_detach(window, mine);
    MPI_Win_free(&window);
    if (flavour != ALLOCATED) free(mine);
}

static void with_fences(void) {
    int64_t one = 1;
    fill(1);
    MPI_Win_fence(0, window);
    put_right();
    MPI_Accumulate(&one, 1, MPI_INT64_T, 0, at(0, COUNTER), 1, MPI_INT64_T, MPI_SUM, window);
    MPI_Win_fence(0, window);
    expect(mine, left, 1);
    CHECK(rank != 0 || mine[COUNTER] == ranks);
    memset(local, 0, sizeof local);
    MPI_Get(local, DATA, MPI_INT64_T, right, at(right, 0), DATA, MPI_INT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    expect(local, rank, 1);
}

static void with_post_and_start(void) {
    MPI_Group world, origins, targets;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &left, &origins);
    MPI_Group_incl(world, 1, &right, &targets);
    for (int salt = 2; salt < 5; salt++) {
        fill(salt);
        MPI_Win_post(origins, 0, window);
        MPI_Win_start(targets, 0, window);
        put_right();
        MPI_Win_complete(window);
        MPI_Win_wait(window);
        expect(mine, left, salt);
    }
    MPI_Group_free(&targets);
    MPI_Group_free(&origins);
    MPI_Group_free(&world);
}

/* A read and a write under the lock lose no increment only if the lock excludes and unlock flushes. */
static void with_exclusive_locks(void) {
    int64_t value;
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, 0, at(0, GUARDED), 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, at(0, GUARDED), 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(rank != 0 || mine[GUARDED] == ranks * ROUNDS);
}

static void with_shared_locks(void) {
    int64_t one = 1, zero = 0, claim = rank + 1, old, tickets = 0, drawn = ranks * ROUNDS;
    MPI_Request request;
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 0, at(0, TICKET), MPI_SUM, window);
        MPI_Win_flush(0, window);
        tickets += old;
    }
    MPI_Compare_and_swap(&claim, &zero, &old, MPI_INT64_T, 0, at(0, WINNER), window);
    fill(5);
    put_right();
    MPI_Win_flush_all(window);
    memset(local, 0, sizeof local);
    if (OMPI_MAJOR_VERSION == 4 && flavour == DYNAMIC) {
        /* There MPI_Rget unpacks bytes that are no key, and fails on UCX too. */
        MPI_Get(local, DATA, MPI_INT64_T, right, at(right, 0), DATA, MPI_INT64_T, window);
        MPI_Win_flush_local(right, window);
    } else {
        MPI_Rget(local, DATA, MPI_INT64_T, right, at(right, 0), DATA, MPI_INT64_T, window, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    expect(local, rank, 5);
    MPI_Win_unlock_all(window);

    int64_t sums[2] = {tickets, old == 0};
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sums[0] == drawn * (drawn - 1) / 2 && sums[1] == 1);
    expect(mine, left, 5);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks <= MAX_RANKS);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (flavour = ALLOCATED; flavour <= DYNAMIC; flavour++) {
        void (*steps[])(void) = {with_fences, with_post_and_start, with_exclusive_locks, with_shared_locks};
        open_window();
        for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
            steps[step]();
            MPI_Barrier(MPI_COMM_WORLD);
        }
        close_window();
    }
    check_library();
    printf("rank %d passed\n", rank);
    fflush(stdout);
    return MPI_Finalize();
}
