/* What the benchmark's files share. main.c says how to run it. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(ok) do { if (!(ok)) { fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #ok); _exit(1); } } while (0)
#define OK(call) CHECK((call) == UCS_OK)
#define EACH(item, table) for (const __typeof__(*(table)) *item = (table); item < (table) + sizeof(table) / sizeof *(table); item++)

enum { KIB = 1 << 10, MIB = 1 << 20, MOST_PEERS = 64, MOST_REGIONS = 16, MOST_THREADS = 4 };
enum role { ORIGIN, TARGET };

/* main.c: which cases run. */
bool wanted(const char *name);
bool named(const char *family);
/* Whether the library can run a case. fabric/adapter.c has its own. */
bool offered(const char *name);

/* The families. */
void basic_cases(void), sweep_cases(void), growth_cases(void);
void rma_cases(void), key_cases(void), message_cases(void), matching_cases(void);

/* pair.c: an origin and a target, each a fresh process on a CPU of its own. */
struct scene {
    const char *name;
    uint64_t features;
    /* Workers in the target; the origin has one, with an endpoint to each. 0 means 1. */
    int peers;
    /* Threads on the origin's worker. Any number but 0 asks for UCS_THREAD_MODE_MULTI. */
    int threads;
    /* Whether the target's workers have endpoints to the origin. */
    bool both_ways;
    /* Both processes call `prepare` before they connect. Then the origin calls `drive`, and the target serves. */
    void (*prepare)(void), (*drive)(void);
    /* Whether the target keeps its CPU busy, and polls only ten times a second. */
    bool computes;
};

struct region {
    char *mine;
    uint64_t theirs;
};

extern enum role me;
extern struct scene scene;
extern ucp_context_h context;
extern ucp_worker_h workers[MOST_PEERS];
extern ucp_ep_h eps[MOST_PEERS];
extern ucp_rkey_h keys[MOST_PEERS][MOST_REGIONS];
extern struct region regions[MOST_REGIONS];
extern int worker_count, failed_scenes;
extern double start_up_ns;

void play(struct scene chosen);
/* Registers `memory`, or has the library allocate if that is null, as the next of `regions`. */
void expose(void *memory, size_t length);
const void *packed_key(int region);
ucp_ep_h connect_to_peer(int peer);
/* Has the target call `job`; `answered` waits until it has returned. */
void ask(void (*job)(long), long argument);
void answered(void);
/* Memory that the processes of later scenes share. */
void *shared_memory(size_t length);
void *zeroed(size_t length);
/* Calls `run` on each of the scene's threads, with `steps` for each. */
void on_threads(void (*run)(int thread, long steps), long steps);
double bare_round_trip_ns(void);

/* measure.c */
struct timing {
    void (*run)(long steps);
    /* Checks the bytes after each run, outside the time. It may be null. */
    void (*check)(void);
    long operations_per_step;
    double round_ns;
};

double now(void);
double time_each(void (*run)(long), long steps);
void measure(const char *name, struct timing timing);
/* Every process draws the same sequence. */
uint64_t random_word(void);
size_t random_between(size_t least, size_t most);
void random_fill(void *bytes, size_t length);

static const ucp_request_param_t plain;

static inline void progress(void) {
    unsigned events = ucp_worker_progress(workers[0]);
    for (int i = 1; i < worker_count; i++) events += ucp_worker_progress(workers[i]);
    /* Threads may share a CPU. */
    if (scene.threads > 1 && events == 0 && me == ORIGIN) sched_yield();
}

static inline void finish(ucs_status_ptr_t request) {
    if (request == NULL) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) progress();
    OK(status);
    ucp_request_free(request);
}

static inline void release(ucs_status_ptr_t request) {
    if (request == NULL) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucp_request_free(request);
}

static inline void flush(void) { finish(ucp_ep_flush_nbx(eps[0], &plain)); }
static inline void flush_worker(void) { finish(ucp_worker_flush_nbx(workers[0], &plain)); }
