/* Starts the two processes of a scene, connects them, and lets the origin give the target jobs. */
#include "bench.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { SET_UP_SECONDS = 20, BARE_TRIPS = 1000 };

/* What the two processes tell each other, outside the library under test. */
static struct board {
    struct side {
        char addresses[MOST_PEERS][4096], keys[MOST_REGIONS][1024];
        uint64_t bases[MOST_REGIONS];
        int region_count;
    } sides[2];
    _Alignas(128) _Atomic int arrivals;
    _Alignas(128) void (*_Atomic job)(long);
    long argument;
    _Alignas(128) volatile uint64_t ping;
    _Alignas(128) volatile uint64_t pong;
} *board;

enum role me;
struct scene scene;
ucp_context_h context;
ucp_worker_h workers[MOST_PEERS];
ucp_ep_h eps[MOST_PEERS];
ucp_rkey_h keys[MOST_PEERS][MOST_REGIONS];
struct region regions[MOST_REGIONS];
int worker_count, failed_scenes;
double start_up_ns;

void *shared_memory(size_t length) {
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void *zeroed(size_t length) {
    void *memory;
    CHECK(posix_memalign(&memory, 4096, length) == 0);
    return memset(memory, 0, length);
}

void ask(void (*job)(long), long argument) {
    board->argument = argument;
    board->job = job;
}

void answered(void) { while (board->job) ucp_worker_progress(workers[0]); }

static void bare_exchange(long trips) {
    static uint64_t serial;
    while (trips--) {
        serial++;
        if (me == ORIGIN) board->ping = serial;
        while ((me == ORIGIN ? board->pong : board->ping) != serial) {}
        if (me == TARGET) board->pong = serial;
    }
}

double bare_round_trip_ns(void) {
    ask(bare_exchange, 1 + BARE_TRIPS);
    bare_exchange(1);
    double each = time_each(bare_exchange, BARE_TRIPS);
    answered();
    return each;
}

static bool pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    return sched_setaffinity(0, sizeof set, &set) == 0;
}

struct share {
    pthread_t id;
    void (*run)(int, long);
    int thread;
    long steps;
};

static void *run_share(void *argument) {
    struct share *share = argument;
    /* On a machine with no such CPU, it stays on the origin's. */
    pin(TARGET + share->thread);
    share->run(share->thread, share->steps);
    return NULL;
}

void on_threads(void (*run)(int, long), long steps) {
    struct share shares[MOST_THREADS];
    for (int i = 1; i < scene.threads; i++) {
        shares[i] = (struct share){.run = run, .thread = i, .steps = steps};
        CHECK(pthread_create(&shares[i].id, NULL, run_share, &shares[i]) == 0);
    }
    run(0, steps);
    for (int i = 1; i < scene.threads; i++) CHECK(pthread_join(shares[i].id, NULL) == 0);
}

void expose(void *memory, size_t length) {
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory, .length = length, .flags = memory ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    struct side *side = &board->sides[me];
    int region = side->region_count++;
    ucp_mem_h handle;
    void *packed;
    size_t packed_length;
    OK(ucp_mem_map(context, &params, &handle));
    OK(ucp_mem_query(handle, &attr));
    regions[region].mine = memory ? memory : memset(attr.address, 0, length);
    side->bases[region] = (uintptr_t)regions[region].mine;
    OK(ucp_rkey_pack(context, handle, &packed, &packed_length));
    CHECK(packed_length <= sizeof *side->keys);
    memcpy(side->keys[region], packed, packed_length);
    ucp_rkey_buffer_release(packed);
}

const void *packed_key(int region) { return board->sides[!me].keys[region]; }

ucp_ep_h connect_to_peer(int peer) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)board->sides[!me].addresses[me == ORIGIN ? peer : 0]};
    ucp_ep_h created;
    OK(ucp_ep_create(workers[me == ORIGIN ? 0 : peer], &params, &created));
    return created;
}

static void open_workers(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = scene.features};
    ucp_worker_params_t worker_params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = scene.threads && me == ORIGIN ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE};
    double began = now();
    OK(ucp_init(&params, NULL, &context));
    worker_count = me == ORIGIN ? 1 : scene.peers;
    for (int i = 0; i < worker_count; i++) {
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_ADDRESS};
        OK(ucp_worker_create(context, &worker_params, &workers[i]));
        OK(ucp_worker_query(workers[i], &attr));
        CHECK(attr.thread_mode >= worker_params.thread_mode && attr.address_length <= sizeof *board->sides->addresses);
        memcpy(board->sides[me].addresses[i], attr.address, attr.address_length);
    }
    start_up_ns = now() - began;
}

static void meet(void) {
    static int meetings;
    meetings++;
    board->arrivals++;
    while (board->arrivals < 2 * meetings) progress();
}

static void connect_all(void) {
    const struct side *other = &board->sides[!me];
    for (int peer = 0; peer < scene.peers; peer++) {
        eps[peer] = connect_to_peer(peer);
        for (int region = 0; region < other->region_count; region++) {
            regions[region].theirs = other->bases[region];
            OK(ucp_ep_rkey_unpack(eps[peer], other->keys[region], &keys[peer][region]));
        }
        finish(ucp_ep_flush_nbx(eps[peer], &plain));
    }
}

static void serve(void) {
    for (double polled = 0;;) {
        if (!scene.computes) progress();
        else if (now() - polled > 1e8) progress(), polled = now();
        void (*job)(long) = board->job;
        if (job == NULL) continue;
        job(board->argument);
        board->job = NULL;
    }
}

static void leave(long status) { _exit(status); }

static pid_t start(enum role role) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child) return child;
    me = role;
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && pin(role));
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
    if (me == ORIGIN) alarm(SET_UP_SECONDS);
    open_workers();
    scene.prepare();
    meet();
    if (me == ORIGIN || scene.both_ways) connect_all();
    meet();
    if (me == TARGET) serve();
    scene.drive();
    ask(leave, 0);
    _exit(0);
}

void play(struct scene chosen) {
    scene = chosen;
    if (scene.peers == 0) scene.peers = 1;
    board = shared_memory(sizeof *board);
    pid_t origin = start(ORIGIN), target = start(TARGET);
    int first, second;
    pid_t other = wait(&first) == origin ? target : origin;
    if (first) kill(other, SIGKILL);
    CHECK(waitpid(other, &second, 0) == other && munmap(board, sizeof *board) == 0);
    int status = first ? first : second;
    if (status == 0) return;
    /* `compare` drops the rounds that this scene has printed. */
    const char *how = !WIFSIGNALED(status) ? "a check failed" : WTERMSIG(status) == SIGALRM ? "it hung" : strsignal(WTERMSIG(status));
    printf("failed\t%s\t%s\n", scene.name, how);
    failed_scenes++;
}
