/* Ping-pong and streams of messages: active ones as "work.", and the same with tags as "tag.".
 *
 * Message k starts at word k of `source`, and that word names k. So a receiver knows the bytes and the
 * length to expect, in whatever order messages come. It copies each out, and checks its length and both
 * ends. After each round one more step, which isn't timed, checks every byte.
 */
#include "bench.h"

enum { SCRIPT = 4096, LONGEST_WINDOW = 8192, MESSAGE_ID = 1, TAG = 0x5eed, RECEIPT = 8 };

static const struct message_case {
    const char *name;
    /* If `most` is given, each message's length is drawn afresh. */
    size_t least, most;
    /* A stream sends this many, and then awaits a receipt. With none it is a ping-pong, timed by the round trip. */
    int window, peers, threads;
    /* Open MPI sets this flag on every MPI_Isend. */
    bool multi_send;
    /* Both sides sleep whenever they have no progress to make. */
    bool sleeps;
    /* The receiver posts one receive at a time, so most messages come before theirs. It is only for tags. */
    bool singly;
    /* In a ping-pong, both sides send before they wait. */
    bool crosses;
    /* Each side polls until there is no progress to make, and only then looks at what has come. */
    bool drains;
} cases[] = {
    {"pingpong.16", .least = 16},
    {"pingpong.16_locked", 16, .threads = 1},
    {"pingpong.to_512", .least = 16, 512},
    {"pingpong.200_8_peers", 200, .peers = 8},
    {"pingpong.3000", .least = 3000},
    {"pingpong.20k", .least = 20000},
    {"pingpong.100k", .least = 100000},

    {"stream.16", 16, .window = 256},
    {"stream.16_multi_send", 16, .window = 256, .multi_send = true},
    {"stream.16_long", 16, .window = LONGEST_WINDOW},
    {"stream.16_8_peers", 16, .window = 512, .peers = 8},
    {"stream.16_64_peers", 16, .window = 1024, .peers = 64},
    {"stream.16_2_threads", 16, .window = 256, .threads = 2},
    {"stream.to_64", 8, 64, .window = 256},
    {"stream.3000", 3000, .window = 128},
    {"stream.to_6000", 100, 6000, .window = 128},

    {"exchange.16", 16, .crosses = true},
    {"exchange.to_512", 16, 512, .crosses = true},
    {"exchange.5000", 5000, .crosses = true},
    {"draining.16", 16, .drains = true},
    {"draining.to_5000", 16, 5000, .drains = true},
    {"draining.200_8_peers", 200, .peers = 8, .drains = true},
    {"sleeping.16", 16, .sleeps = true},
    {"sleeping.to_20k", 16, 20000, .sleeps = true},
    {"singly.16", 16, .window = 256, .singly = true},
    {"singly.5000", 5000, .window = 128, .singly = true},
    {"singly.to_30k", 100, 30000, .window = 64, .singly = true},
    {"long_pingpong.8m", .least = 8 * MIB},
}, *chosen;

static bool tagged, thorough;
static uint32_t lengths[SCRIPT];
static uint64_t *source;
static char *landing;
static size_t slot;
static int slots, thread_count;

static struct { _Alignas(128) long sent; } senders[MOST_THREADS];
/* Handlers run under the worker's lock, on any thread. `awaited` counts what callers have asked for. */
static volatile long arrived;
static _Atomic long awaited;
static uint64_t sum_of_names;

static void accept_message(const char *bytes, size_t length) {
    uint64_t name = *(const uint64_t *)bytes % SCRIPT;
    const char *sent = (const char *)&source[name];
    CHECK(length == (me == ORIGIN && chosen->window ? RECEIPT : lengths[name]));
    CHECK(memcmp(bytes, sent, 8) == 0 && memcmp(bytes + length - 8, sent + length - 8, 8) == 0);
    if (thorough) CHECK(memcmp(bytes, sent, length) == 0);
    sum_of_names += name;
    arrived++;
}

static void pulled(void *request, ucs_status_t status, size_t length, void *into) {
    OK(status);
    accept_message(into, length);
    ucp_request_free(request);
}

static ucs_status_t handle(void *worker, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *arrival) {
    static unsigned begun;
    (void)header, (void)header_length;
    char *into = landing + (begun++ & (slots - 1)) * slot;
    CHECK(length <= slot);
    if (!(arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        accept_message(memcpy(into, data, length), length);
        return UCS_OK;
    }
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb.recv_am = pulled, .user_data = into};
    ucs_status_ptr_t request = ucp_am_recv_data_nbx(worker, data, into, length, &param);
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request == NULL) accept_message(into, length);
    return UCS_OK;
}

static void matched(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *into) {
    CHECK(status == UCS_OK && info->sender_tag == TAG);
    accept_message(into, info->length);
    ucp_request_free(request);
}

/* Messages go to the peers in turn. Their count is a power of two. */
static int peer_of(long serial) { return serial & (scene.peers - 1); }

/* Gets ready for `count` more messages, and returns what `arrived` will be when they are here. */
static long expect(int count) {
    long first = (awaited += count) - count;
    for (long i = first; tagged && i < first + count; i++) {
        ucp_request_param_t param;
        param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        param.cb.recv = matched;
        param.user_data = landing + (i & (slots - 1)) * slot;
        CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(workers[me == TARGET ? peer_of(i) : 0], param.user_data, slot, TAG, -1, &param)));
    }
    return first + count;
}

static void await(long count) {
    if (chosen->sleeps)
        while (arrived < count) if (ucp_worker_progress(workers[0]) == 0) OK(ucp_worker_wait(workers[0]));
    if (chosen->drains)
        while (arrived < count) for (int i = 0; i < worker_count; i++) while (ucp_worker_progress(workers[i])) {}
    while (arrived < count) progress();
}

static inline ucs_status_ptr_t post(long serial, size_t length) {
    static const ucp_request_param_t multi_send = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};
    const ucp_request_param_t *param = chosen->multi_send && me == ORIGIN ? &multi_send : &plain;
    const void *bytes = &source[serial % SCRIPT];
    ucp_ep_h ep = eps[peer_of(serial)];
    return tagged ? ucp_tag_send_nbx(ep, bytes, length, TAG, param) : ucp_am_send_nbx(ep, MESSAGE_ID, NULL, 0, bytes, length, param);
}

static void ping_pong(long trips) {
    for (long *serial = &senders[0].sent; trips--; ++*serial) {
        long count = expect(1);
        if (me == TARGET && !chosen->crosses) await(count);
        finish(post(*serial, lengths[*serial % SCRIPT]));
        await(count);
    }
}

static void send_windows(int thread, long windows) {
    ucs_status_ptr_t requests[LONGEST_WINDOW];
    for (long *serial = &senders[thread].sent; windows--;) {
        for (int i = 0; i < chosen->window; i++, ++*serial) requests[i] = post(*serial, lengths[*serial % SCRIPT]);
        for (int i = 0; i < chosen->window; i++) finish(requests[i]);
        await(expect(1));
    }
}

static void receive_windows(long windows) {
    while (windows--) {
        const int at_once = chosen->singly ? 1 : chosen->window;
        for (int i = 0; i < chosen->window; i += at_once) await(expect(at_once));
        finish(post(0, RECEIPT));
    }
}

static void run(long steps) {
    if (chosen->window) ask(receive_windows, steps * thread_count), on_threads(send_windows, steps);
    else ask(ping_pong, steps), ping_pong(steps);
    answered();
}

static void set_thorough(long on) { thorough = on; }

static void both_thorough(bool on) {
    set_thorough(on);
    ask(set_thorough, on);
    answered();
}

/* No message was lost or repeated. */
static void check_names(long sent) {
    long laps = sent / SCRIPT, rest = sent % SCRIPT;
    CHECK(arrived == sent * thread_count);
    CHECK(sum_of_names == (uint64_t)thread_count * (laps * SCRIPT * (SCRIPT - 1) + rest * (rest - 1)) / 2);
}

static void check(void) {
    both_thorough(true);
    run(1);
    both_thorough(false);
    ask(check_names, senders[0].sent);
    answered();
}

static void prepare(void) {
    slot = ((chosen->most ? chosen->most : chosen->least) + 7) / 8 * 8;
    slots = chosen->window ? chosen->window : 1;
    landing = zeroed(slots * slot);
    random_fill(source = zeroed(8 * SCRIPT + slot), 8 * SCRIPT + slot);
    for (int k = 0; k < SCRIPT; k++) {
        source[k] += k - source[k] % SCRIPT;
        lengths[k] = chosen->most ? random_between(chosen->least, chosen->most) : chosen->least;
    }
    for (int i = 0; !tagged && i < worker_count; i++) {
        ucp_am_handler_param_t handler = {
            .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                          UCP_AM_HANDLER_PARAM_FIELD_ARG,
            .id = MESSAGE_ID, .flags = UCP_AM_FLAG_WHOLE_MSG, .cb = handle, .arg = workers[i]};
        OK(ucp_worker_set_am_recv_handler(workers[i], &handler));
    }
}

static void drive(void) {
    /* A step of a ping-pong meets one peer, so the timer's own warm-up could end before all have connected. */
    if (!chosen->window) run(16 * scene.peers);
    measure(scene.name, (struct timing){run, check, slots * thread_count, 4e6 * thread_count});
}

void message_cases(void) {
    for (int tags = 0; tags <= 1; tags++) {
        EACH(it, cases) {
            char name[64];
            snprintf(name, sizeof name, "%s.%s", tags ? "tag" : "work", it->name);
            chosen = it, tagged = tags, thread_count = it->threads ? it->threads : 1;
            uint64_t features = (tags ? UCP_FEATURE_TAG : UCP_FEATURE_AM) | (it->sleeps ? UCP_FEATURE_WAKEUP : 0);
            if (!wanted(name) || (it->singly && !tags)) continue;
            play((struct scene){name, features, it->peers, it->threads, .both_ways = true, .prepare = prepare, .drive = drive});
        }
    }
}
