/* Seeded random traffic of every kind between processes, which check each byte and rucx's promises of order.
 *
 *     random_traffic SEED RANKS THREADS ROUNDS
 *
 * Each thread has an endpoint to the same thread of each rank, its own too. Both ends draw the same operations for a
 * round, so a receiver knows what to expect. Ranks stall, sleep and reconnect at random. Meanwhile visitors send to
 * them all, and are stopped or killed as they do. */
#include "check.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define OK(call) CHECK((call) == UCS_OK)
#define EACH(it, count) for (int it = 0; it < (count); it++)

enum { MOST = 8, LONGEST = 2 << 20, AREA = 1 << 20, MOST_OPS = 600, PATIENCE = 60 };
enum kind { TAGGED, ACTIVE, STREAM, PUT, GET, ADD, FETCH, FLUSH, KINDS };
enum { MESSAGE, KEPT_MESSAGE, REPLY, VISIT };
static const uint64_t VISITORS_TAG = -1;

/* All ranks share it. A rank's first region is on its heap, and the library allocates the second. */
static struct {
    atomic_long arrivals, leavers;
    size_t visitors_area;
    struct { char address[4096], keys[2][1024], *regions[2]; } ranks[MOST + 1];
} *board;

/* Its bytes are those of `source` from `from` on. */
struct op { enum kind kind; size_t from, length; uint64_t dice; };

/* It starts each active message. `stamp` is a word that its sender has put before it. */
struct header { int rank, thread; uint64_t serial, *stamp; size_t from, length; };

/* An operation under way. Its buffer is checked against `expected`, if that is set, and then spoilt. */
struct job {
    char *buffer, *expected;
    size_t length;
    int thread;
    ucp_dt_iov_t pieces[3];
    /* For one with no callback, which its thread polls. */
    void *request;
    struct job *next;
};

/* The copy is what this thread's area in each of the peer's regions holds, once all that it has started is applied. */
static struct link { ucp_ep_h ep; ucp_rkey_h keys[2]; char *copies[2]; uint64_t sent, handled; } links[MOST][MOST];
static struct { uint64_t dice; struct job *polled; atomic_long open; } selves[MOST];

static uint64_t seed, round_number;
static int ranks, threads, me;
static char source[2 * LONGEST];
static ucp_worker_h worker;
static ucp_datatype_t packed;
static const ucp_request_param_t plain;
/* Data that handlers have kept. */
static struct kept { char *data; struct header header; } kept[64];
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t below(uint64_t *dice, uint64_t end) {
    *dice = *dice * 6364136223846793005 + 1442695040888963407;
    return (*dice >> 24 ^ *dice >> 47) % end;
}

static uint64_t dice_for(uint64_t what) {
    uint64_t dice = seed << 40 ^ round_number << 16 ^ what;
    return dice ^= below(&dice, -1);
}

/* Most lengths are near a power of two, where protocols change. */
static int plan(int from, int to, int thread, struct op *ops) {
    uint64_t dice = dice_for(1 << 15 | from << 8 | to << 4 | thread);
    int bits = 4 + below(&dice, 18), kinds = 1 + below(&dice, (1 << KINDS) - 1), count = 0;
    for (int most = below(&dice, 2) ? 4 : bits < 14 ? MOST_OPS : 24, left = below(&dice, most); left--;) {
        size_t power = 1 << (below(&dice, 2) ? bits : (int)below(&dice, bits + 1)), slack = below(&dice, 2) ? 40 : power;
        struct op op = {below(&dice, KINDS), below(&dice, LONGEST), labs((long)(power - below(&dice, slack))), dice};
        if (kinds >> op.kind & 1 && (op.length > 0 || op.kind < STREAM)) ops[count++] = op;
    }
    return count;
}

static void *start_packing(void *context, const void *job, size_t count) { return (void)context, (void)count, (void *)job; }
static void *start_unpacking(void *context, void *job, size_t count) { return start_packing(context, job, count); }
static size_t packed_size(void *job) { return ((struct job *)job)->length; }
static void finish_packing(void *job) { CHECK(((struct job *)job)->buffer); }

static size_t pack(void *job, size_t at, void *into, size_t room) {
    size_t length = packed_size(job) - at < room ? packed_size(job) - at : room;
    return memcpy(into, ((struct job *)job)->buffer + at, length), length;
}

static ucs_status_t unpack(void *job, size_t at, const void *bytes, size_t length) {
    CHECK(at + length <= packed_size(job));
    return memcpy(((struct job *)job)->buffer + at, bytes, length), UCS_OK;
}

static char *copy_of(const void *bytes, size_t length) { return memcpy(malloc(length + 1), bytes, length); }

static struct job *new_job(int thread, const void *bytes, size_t length, bool is_filled) {
    struct job *job = malloc(sizeof *job);
    char *copy = copy_of(bytes, length);
    *job = (struct job){.buffer = copy, .length = length, .thread = thread};
    if (is_filled) job->buffer = calloc(1, length + 1), job->expected = copy;
    selves[thread].open++;
    return job;
}

static void end_job(struct job *job, ucs_status_t status) {
    OK(status);
    CHECK(!job->expected || memcmp(job->buffer, job->expected, job->length) == 0);
    explicit_bzero(job->buffer, job->length);
    selves[job->thread].open--;
    free(job->buffer), free(job->expected), free(job);
}

static void ended(void *request, ucs_status_t status, void *job) { end_job(job, status), ucp_request_free(request); }

static void filled(void *request, ucs_status_t status, size_t length, void *job) {
    CHECK(status != UCS_OK || length == packed_size(job));
    ended(request, status, job);
}

static void matched(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *job) {
    filled(request, status, info->length, job);
}

/* What a call takes for a job: mostly with a callback, and sometimes with a list or a generic datatype. */
struct call { void *buffer; size_t count; ucp_request_param_t param; };

static struct call call_for(struct job *job, void *callback, uint64_t *dice) {
    struct call call = {job->buffer, job->length, {.cb.send = callback, .user_data = job}};
    if (!dice || below(dice, 3)) call.param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    if (!dice || below(dice, 4)) return call;
    size_t second = below(dice, job->length + 1), third = second + below(dice, job->length - second + 1);
    job->pieces[0] = (ucp_dt_iov_t){job->buffer, second};
    job->pieces[1] = (ucp_dt_iov_t){job->buffer + second, third - second};
    job->pieces[2] = (ucp_dt_iov_t){job->buffer + third, job->length - third};
    call.param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    if (below(dice, 2)) call.buffer = job->pieces, call.count = 3, call.param.datatype = ucp_dt_make_iov();
    else call.buffer = job, call.count = 1, call.param.datatype = packed;
    return call;
}

static void with_flags(struct call *call, uint32_t flags) {
    call->param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS, call->param.flags = flags;
}

static void started(const struct call *call, ucs_status_ptr_t request) {
    struct job *job = call->param.user_data;
    if (!UCS_PTR_IS_PTR(request)) end_job(job, UCS_PTR_STATUS(request));
    else if (!(call->param.op_attr_mask & UCP_OP_ATTR_FIELD_CALLBACK))
        job->request = request, job->next = selves[job->thread].polled, selves[job->thread].polled = job;
}

/* Says whether anything happened. */
static bool progress(int thread) {
    bool has_worked = ucp_worker_progress(worker);
    for (struct job **at = &selves[thread].polled, *job; (job = *at);) {
        ucs_status_t status = ucp_request_check_status(job->request);
        if (status == UCS_INPROGRESS) at = &job->next;
        else *at = job->next, ended(job->request, status, job), has_worked = true;
    }
    return has_worked;
}

static void keep(int place, struct kept new) {
    pthread_mutex_lock(&kept_lock);
    struct kept old = kept[place];
    kept[place] = new;
    pthread_mutex_unlock(&kept_lock);
    if (!old.data) return;
    CHECK(memcmp(old.data, source + old.header.from, old.header.length) == 0);
    ucp_am_data_release(worker, old.data);
}

static ucs_status_t handle(void *id, const void *bytes, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *arrival) {
    struct header header;
    bool is_reply = (intptr_t)id == REPLY;
    if ((intptr_t)id == VISIT) return UCS_OK;
    CHECK(header_length >= sizeof header);
    memcpy(&header, bytes, sizeof header);
    CHECK(length == header.length && memcmp((char *)bytes + sizeof header, source, header_length - sizeof header) == 0);
    CHECK(is_reply || header.serial == ++links[header.rank][header.thread].handled);
    CHECK(is_reply || !header.stamp || *(volatile uint64_t *)header.stamp >= header.serial);
    if (arrival->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) {
        CHECK(arrival->reply_ep == links[header.rank][header.thread].ep);
        struct call call = call_for(new_job(header.thread, source + header.from, length, false), ended, NULL);
        started(&call, ucp_am_send_nbx(arrival->reply_ep, REPLY, &header, sizeof header, call.buffer, length, &call.param));
    }
    ucs_status_t verdict = UCS_OK;
    if (arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        struct call call = call_for(new_job(header.thread, source + header.from, length, true), filled, NULL);
        started(&call, ucp_am_recv_data_nbx(worker, data, call.buffer, length, &call.param));
    } else if (arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA && length > 0 && header.from % 3 == 0) {
        keep(header.from / 3 % 64, (struct kept){data, header}), verdict = UCS_INPROGRESS;
    } else {
        CHECK(length == 0 || memcmp(data, source + header.from, length) == 0);
    }
    selves[header.thread].open--;
    return verdict;
}

static uint64_t tag_of(int from, int thread, struct op op) { return (uint64_t)from << 40 | thread << 8 | op.from % 4; }

/* An area's first word is the stamp. */
static void start_rma(int to, int thread, struct op op) {
    struct link *link = &links[to][thread];
    size_t length = op.kind >= ADD ? 8 : op.length % (AREA - 16) + 1, which = below(&op.dice, 4) == 0;
    size_t at = 8 + below(&op.dice, below(&op.dice, 2) ? 8 : AREA - 8 - length);
    at -= op.kind >= ADD ? at % 8 : 0;
    char *copy = link->copies[which] + at;
    uint64_t remote = (uintptr_t)board->ranks[to].regions[which] + (me * threads + thread) * AREA + at, operand = op.dice;
    bool reads = op.kind == GET || op.kind == FETCH;
    struct job *job = new_job(thread, reads ? copy : source + op.from, length, reads);
    struct call call = call_for(job, ended, op.kind >= ADD ? NULL : &op.dice);
    if (op.kind == PUT) {
        memcpy(copy, source + op.from, length);
        started(&call, ucp_put_nbx(link->ep, call.buffer, call.count, remote, link->keys[which], &call.param));
    } else if (op.kind == GET) {
        started(&call, ucp_get_nbx(link->ep, call.buffer, call.count, remote, link->keys[which], &call.param));
    } else {
        *(uint64_t *)copy += operand;
        call.param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | (reads ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
        call.param.datatype = ucp_dt_make_contig(8), call.param.reply_buffer = call.buffer;
        started(&call, ucp_atomic_op_nbx(link->ep, UCP_ATOMIC_OP_ADD, &operand, 1, remote, link->keys[which], &call.param));
    }
}

static void send_active(int to, int thread, struct op op, struct call *call) {
    struct link *link = &links[to][thread];
    struct { struct header fields; char more[2000]; } header = {{me, thread, ++link->sent, NULL, op.from, op.length}, {}};
    size_t more = below(&op.dice, 4) ? 0 : below(&op.dice, sizeof header.more), which = below(&op.dice, 4);
    memcpy(header.more, source, more);
    if (which < 2) {
        header.fields.stamp = (uint64_t *)(board->ranks[to].regions[which] + (me * threads + thread) * AREA);
        struct call put = call_for(new_job(thread, &link->sent, 8, false), ended, NULL);
        started(&put, ucp_put_nbx(link->ep, put.buffer, 8, (uintptr_t)header.fields.stamp, link->keys[which], &put.param));
    }
    bool wants_reply = below(&op.dice, 4) == 0;
    selves[thread].open += wants_reply;
    with_flags(call, (wants_reply ? UCP_AM_SEND_FLAG_REPLY : 0) | (below(&op.dice, 8) ? 0 : UCP_AM_SEND_FLAG_RNDV));
    started(call, ucp_am_send_nbx(link->ep, below(&op.dice, 4) ? MESSAGE : KEPT_MESSAGE, &header, sizeof header.fields + more,
                                  call->buffer, call->count, &call->param));
}

static void start(int to, int thread, struct op op) {
    if (op.kind >= PUT && op.kind != FLUSH) return start_rma(to, thread, op);
    ucp_ep_h ep = links[to][thread].ep;
    struct job *job = new_job(thread, source + op.from, op.kind == FLUSH ? 0 : op.length, false);
    struct call call = call_for(job, ended, op.kind == FLUSH ? NULL : &op.dice);
    __auto_type send_tagged = below(&op.dice, 8) ? ucp_tag_send_nbx : ucp_tag_send_sync_nbx;
    if (op.kind == ACTIVE) send_active(to, thread, op, &call);
    else if (op.kind == STREAM) started(&call, ucp_stream_send_nbx(ep, call.buffer, call.count, &call.param));
    else if (op.kind == TAGGED) started(&call, send_tagged(ep, call.buffer, call.count, tag_of(me, thread, op), &call.param));
    else started(&call, op.from % 4 ? ucp_ep_flush_nbx(ep, &call.param) : ucp_worker_flush_nbx(worker, &call.param));
}

static void receive(int from, int thread, struct op op) {
    if (op.kind != TAGGED && op.kind != STREAM) return;
    uint64_t *dice = &selves[thread].dice, tag = tag_of(from, thread, op), mask = below(dice, 4) ? -1ul : ~0xf0ul;
    struct job *job = new_job(thread, source + op.from, op.length, true);
    struct call call = call_for(job, op.kind == STREAM ? (void *)filled : matched, dice);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h claimed;
    if (op.kind == STREAM) {
        with_flags(&call, UCP_STREAM_RECV_FLAG_WAITALL);
        started(&call, ucp_stream_recv_nbx(links[from][thread].ep, call.buffer, call.count, &info.length, &call.param));
    } else if (below(dice, 4) == 0 && (claimed = ucp_tag_probe_nb(worker, tag, mask, 1, &info))) {
        CHECK(info.length == op.length && info.sender_tag == tag);
        started(&call, ucp_tag_msg_recv_nbx(worker, call.buffer, call.count, claimed, &call.param));
    } else {
        started(&call, ucp_tag_recv_nbx(worker, call.buffer, call.count, tag, mask, &call.param));
    }
}

/* Lists 0 to `ranks - 1` are what the thread sends, and the others what it receives. */
static void *run_round(void *number) {
    int thread = (intptr_t)number, counts[2 * MOST], done[2 * MOST] = {}, left = 0;
    struct op (*ops)[MOST_OPS] = calloc(2 * ranks, sizeof *ops);
    EACH(peer, ranks) {
        left += counts[peer] = plan(me, peer, thread, ops[peer]);
        left += counts[ranks + peer] = plan(peer, me, thread, ops[ranks + peer]);
        EACH(nth, counts[ranks + peer]) selves[thread].open += ops[ranks + peer][nth].kind == ACTIVE;
    }
    uint64_t *dice = &selves[thread].dice;
    *dice = dice_for(me << 4 | thread);
    int poll_odds = 1 << below(dice, 10), run_odds = 1 << below(dice, 10), sleeps = threads == 1 && below(dice, 2);
    for (int list = 0; left > 0;) {
        if (done[list] == counts[list] || below(dice, run_odds) == 0) list = below(dice, 2 * ranks);
        if (done[list] == counts[list]) continue;
        (list < ranks ? start : receive)(list % ranks, thread, ops[list][done[list]++]), left--;
        if (below(dice, poll_odds) == 0) EACH(turn, 1 << below(dice, 6)) progress(thread);
        if (below(dice, 4000) == 0) usleep(below(dice, 25000));
    }
    while (selves[thread].open > 0) {
        if (progress(thread)) continue;
        if (sleeps) OK(ucp_worker_wait(worker));
        else sched_yield();
    }
    free(ops);
    return NULL;
}

static void barrier(bool polls) {
    static long passed;
    board->arrivals++;
    for (passed += ranks; board->arrivals < passed;)
        if (!polls || !ucp_worker_progress(worker)) sched_yield();
}

static void finish(ucs_status_ptr_t request) {
    struct call call = {.param.user_data = new_job(0, source, 0, false)};
    for (started(&call, request); selves[0].polled;)
        if (!progress(0)) sched_yield();
}

static void connect_all(void) {
    EACH(peer, ranks) EACH(thread, threads) {
        struct link *link = &links[peer][thread];
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)board->ranks[peer].address};
        OK(ucp_ep_create(worker, &params, &link->ep));
        EACH(which, 2) OK(ucp_ep_rkey_unpack(link->ep, board->ranks[peer].keys[which], &link->keys[which]));
        EACH(which, 2) link->copies[which] = link->copies[which] ?: calloc(1, AREA);
    }
    if (me < ranks) barrier(true);
}

static void close_all(void) {
    EACH(peer, ranks) EACH(thread, threads) {
        EACH(which, 2) ucp_rkey_destroy(links[peer][thread].keys[which]);
        finish(ucp_ep_close_nbx(links[peer][thread].ep, &plain));
    }
    barrier(true);
}

static void publish(char *into, size_t room, const void *bytes, size_t length) {
    CHECK(length <= room);
    memcpy(into, bytes, length);
}

static void open_worker(void) {
    ucp_context_h context;
    uint64_t features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features | UCP_FEATURE_WAKEUP};
    OK(ucp_init(&params, NULL, &context));
    ucp_worker_params_t mode = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                .thread_mode = threads > 1 ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE};
    OK(ucp_worker_create(context, &mode, &worker));
    ucp_generic_dt_ops_t packer = {start_packing, start_unpacking, packed_size, pack, unpack, finish_packing};
    OK(ucp_dt_create_generic(&packer, NULL, &packed));
    EACH(id, VISIT + 1) OK(ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id, .flags = id == KEPT_MESSAGE ? UCP_AM_FLAG_PERSISTENT_DATA : 0, .cb = handle, .arg = (void *)(intptr_t)id}));
    void *bytes;
    size_t length, size = (ranks * threads + 1) * AREA;
    OK(ucp_worker_get_address(worker, (ucp_address_t **)&bytes, &length));
    publish(board->ranks[me].address, sizeof board->ranks->address, bytes, length);
    EACH(which, 2) {
        ucp_mem_h handle;
        ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
        OK(ucp_mem_map(context, &(ucp_mem_map_params_t){
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
            .address = which ? NULL : calloc(1, size), .length = size, .flags = which ? UCP_MEM_MAP_ALLOCATE : 0}, &handle));
        OK(ucp_mem_query(handle, &found));
        OK(ucp_rkey_pack(context, handle, &bytes, &length));
        publish(board->ranks[me].keys[which], sizeof board->ranks->keys[0], bytes, length);
        board->ranks[me].regions[which] = found.address;
    }
}

/* Nobody waits for these, and their sender may die half way. */
static void receive_from_visitors(void) {
    static char nowhere[LONGEST];
    for (ucp_tag_recv_info_t info; ucp_tag_probe_nb(worker, VISITORS_TAG, -1, 0, &info);) {
        ucs_status_ptr_t request = ucp_tag_recv_nbx(worker, nowhere, sizeof nowhere, VISITORS_TAG, -1, &plain);
        if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
    }
}

/* It uses the last area of each region. Ranks may leave before it. */
static int visit(uint64_t dice) {
    alarm(PATIENCE);
    threads = 1, me = MOST, open_worker(), connect_all();
    for (int bits = 4 + below(&dice, 17);; ucp_worker_progress(worker)) {
        EACH(nth, 16) {
            size_t length = 1 + below(&dice, 1 << bits), to = below(&dice, ranks), which = below(&dice, 2);
            ucp_ep_h ep = links[to][0].ep;
            ucp_rkey_h key = links[to][0].keys[which];
            uint64_t remote = (uintptr_t)board->ranks[to].regions[which] + board->visitors_area;
            ucs_status_ptr_t request = nth % 4 == 0   ? ucp_tag_send_nbx(ep, source, length, VISITORS_TAG, &plain)
                                       : nth % 4 == 1 ? ucp_am_send_nbx(ep, VISIT, NULL, 0, source, length, &plain)
                                       : nth % 4 == 2 ? ucp_put_nbx(ep, source, length, remote, key, &plain)
                                                      : ucp_get_nbx(ep, source + LONGEST, length, remote, key, &plain);
            if (UCS_PTR_IS_ERR(request)) return 0;
            if (request) ucp_request_free(request);
        }
        usleep(below(&dice, 200));
    }
}

static void send_a_visitor(uint64_t *dice) {
    pid_t visitor = fork();
    if (visitor == 0) _exit(visit(*dice));
    usleep(below(dice, 20000));
    if (below(dice, 2)) kill(visitor, SIGSTOP), usleep(below(dice, 50000));
    kill(visitor, SIGKILL);
    int status;
    CHECK(waitpid(visitor, &status, 0) == visitor && (status == 0 || status == SIGKILL || board->leavers > 0));
}

static int run_rank(uint64_t rounds) {
    alarm(PATIENCE);
    open_worker(), barrier(false), connect_all();
    for (; round_number < rounds; round_number++) {
        alarm(PATIENCE);
        pthread_t others[MOST];
        for (intptr_t thread = 1; thread < threads; thread++)
            CHECK(pthread_create(&others[thread], NULL, run_round, (void *)thread) == 0);
        run_round(0);
        for (int thread = 1; thread < threads; thread++) pthread_join(others[thread], NULL);
        receive_from_visitors();
        uint64_t dice = dice_for(1 << 14);
        barrier(below(&dice, 8));
        if (below(&dice, 8) == 0) EACH(place, 64) keep(place, (struct kept){});
        if (below(&dice, 32) == 0) close_all(), connect_all();
    }
    close_all(), board->leavers++;
    ucp_worker_destroy(worker);
    check_library();
    printf("rank %d passed\n", me);
    return 0;
}

int main(int count, char **args) {
    CHECK(count == 5);
    seed = atol(args[1]), ranks = atoi(args[2]), threads = atoi(args[3]);
    CHECK(ranks > 0 && ranks <= MOST && threads > 0 && threads <= MOST);
    uint64_t dice = seed;
    EACH(at, 2 * LONGEST) source[at] = below(&dice, 256);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    board->visitors_area = ranks * threads * AREA;
    pid_t children[MOST];
    for (; me < ranks; me++)
        if ((children[me] = fork()) == 0) return run_rank(atol(args[4]));
    int status = 0;
    for (pid_t ended; status == 0 && (ended = waitpid(-1, &status, WNOHANG)) >= 0; usleep(1000)) {
        EACH(rank, ranks) children[rank] *= children[rank] != ended;
        if (board->arrivals >= ranks && board->leavers == 0) send_a_visitor(&dice);
    }
    EACH(rank, ranks) if (children[rank] > 0) kill(children[rank], SIGKILL);
    if (status != 0) fprintf(stderr, "seed %s: a rank ended with status %#x\n", args[1], status);
    return status != 0;
}
