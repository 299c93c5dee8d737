/* OpenSHMEM on the symmetric heap, which the library allocates, and on static data, which it doesn't. */
#include "check.h"

#include <shmem.h>

enum { DATA = 1 << 16, ROUNDS = 50 };

struct words {
    long data[DATA], flag, counter, guarded, winner, lock;
    int narrow;
};

static struct words in_static_data;
static long local[DATA];
static int me, count, left, right;

static long pattern(int from, int salt, int word) { return (long)salt << 40 | (long)from << 32 | word; }

static void expect(const long *words, int from, int salt) {
    for (int word = 0; word < DATA; word++) CHECK(words[word] == pattern(from, salt, word));
}

static void puts_and_gets(struct words *words) {
    for (int salt = 1; salt < 4; salt++) {
        for (int word = 0; word < DATA; word++) local[word] = pattern(me, salt, word);
        shmem_long_put_nbi(words->data, local, DATA, right);
        shmem_fence();
        shmem_long_p(&words->flag, salt, right);
        shmem_long_wait_until(&words->flag, SHMEM_CMP_EQ, salt);
        expect(words->data, left, salt);
        shmem_quiet();

        memset(local, 0, sizeof local);
        shmem_long_get_nbi(local, words->data, DATA / 2, right);
        shmem_long_get(local + DATA / 2, words->data + DATA / 2, DATA / 2, right);
        shmem_quiet();
        expect(local, me, salt);
        shmem_barrier_all();
    }
}

static void atomics(struct words *words) {
    long last = -1;
    for (int round = 0; round < ROUNDS; round++) {
        long ticket = shmem_long_atomic_fetch_add(&words->counter, 1, 0);
        CHECK(ticket > last);
        last = ticket;
        shmem_int_atomic_add(&words->narrow, 2, 0);
    }
    long winner = shmem_long_atomic_compare_swap(&words->winner, 0, me + 1, 0);
    shmem_barrier_all();
    CHECK(shmem_long_g(&words->winner, 0) == (winner ? winner : me + 1));
    CHECK(shmem_long_g(&words->counter, 0) == count * ROUNDS);
    CHECK(shmem_int_g(&words->narrow, 0) == 2 * count * ROUNDS);
}

static void locks(struct words *words) {
    for (int round = 0; round < ROUNDS / 5; round++) {
        shmem_set_lock(&words->lock);
        shmem_long_p(&words->guarded, shmem_long_g(&words->guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&words->lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&words->guarded, 0) == count * (ROUNDS / 5));
}

/* PE 0 spins on an atomic to itself, which needs no progress, while the others need it to serve them. */
static void spinning(struct words *words) {
    if (me == 0) words->flag = 0;
    shmem_barrier_all();
    if (me == 0) {
        while (shmem_long_atomic_fetch_add(&words->flag, 0, 0) != count - 1) {}
    } else {
        CHECK(shmem_long_g(&in_static_data.data[0], 0) == pattern(count - 1, 3, 0));
        shmem_long_atomic_fetch_add(&words->flag, 1, 0);
    }
}

int main(void) {
    shmem_init();
    me = shmem_my_pe();
    count = shmem_n_pes();
    left = (me + count - 1) % count;
    right = (me + 1) % count;
    struct words *on_heap = shmem_calloc(1, sizeof *on_heap), *places[] = {&in_static_data, on_heap};
    void (*steps[])(struct words *) = {puts_and_gets, atomics, locks, spinning};
    for (size_t place = 0; place < 2; place++) {
        for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
            shmem_barrier_all();
            steps[step](places[place]);
        }
    }
    shmem_barrier_all();
    shmem_free(on_heap);
    check_library();
    printf("rank %d passed\n", me);
    fflush(stdout);
    shmem_finalize();
    return 0;
}
