/* Puts, gets and atomics on heap memory, as real programs mix them.
 *
 * A case is drawn at random into a script, which runs over and over, a batch to a step. The script's
 * operations commute, so the origin can work out what the target must hold at the end.
 */
#include "bench.h"

enum kind { PUT, GET, FETCH, ADD, ADD32, XOR, OR };

enum {
    PUTS = 1 << PUT, GETS = 1 << GET, FETCHES = 1 << FETCH, ADDS = 1 << ADD,
    ATOMICS = ADDS | 1 << ADD32 | 1 << XOR | 1 << OR,
    SCRIPT = 8192, LONGEST_BATCH = 512, WIDEST = 16 * MIB, TABLE = 64 * MIB, TABLE_SCRIPT = 64 * SCRIPT,
    /* What a put writes depends only on where it lands, and repeats at this distance. */
    PERIOD = 4096 + 64,
};

static const struct rma_case {
    const char *name;
    unsigned kinds;
    /* The length of a put or get. If `most` is given, it is drawn afresh for each. */
    size_t least, most;
    int batch, peers, regions, threads;
    /* A batch ends with a flush, unless this has it wait for each request. */
    bool waits;
    /* Blocks are scattered over 16 MiB at both ends. Other operations aim at 1 MiB, or at a table
     * that no cache holds. */
    bool blocks, table;
    bool computes;
} cases[] = {
    {"work.atomics.add", ADDS, .batch = 512},
    {"work.atomics.mixed", ATOMICS, .batch = 256},
    {"work.atomics.with_puts", ADDS | PUTS, 8, .batch = 512},
    {"work.atomics.with_puts_4_regions", ADDS | PUTS, 8, 64, .batch = 512, .regions = 4},
    {"work.atomics.add_8_peers", ADDS, .batch = 512, .peers = 8},
    {"work.atomics.add_64_peers", ADDS, .batch = 4096, .peers = 64},
    {"work.atomics.add_table", ADDS, .batch = 512, .table = true},
    {"work.atomics.add_locked", ADDS, .batch = 512, .threads = 1},
    {"work.atomics.add_2_threads", ADDS, .batch = 512, .threads = 2},

    {"work.puts.to_64", PUTS, 1, 64, .batch = 256},
    {"work.puts.to_512", PUTS, 8, 512, .batch = 256},
    {"work.puts.to_512_16_regions", PUTS, 8, 512, .batch = 256, .regions = 16},
    {"work.puts.to_256_8_peers", PUTS, 8, 256, .batch = 512, .peers = 8, .regions = 4},
    {"work.puts.to_256_64_peers", PUTS, 8, 256, .batch = 4096, .peers = 64},
    {"work.puts.to_256_4_threads", PUTS, 8, 256, .batch = 256, .threads = 4},

    {"work.gets.8", GETS, 8, .batch = 64, .waits = true},
    {"work.gets.8_flushed", GETS, 8, .batch = 256},
    {"work.gets.8_long", GETS, 8, .batch = SCRIPT},
    {"work.gets.8_table", GETS, 8, .batch = 256, .table = true},
    {"work.gets.to_64_4_regions", GETS, 1, 64, .batch = 128, .regions = 4},
    {"work.gets.8_8_peers", GETS, 8, .batch = 512, .peers = 8},
    {"work.gets.8_2_threads", GETS, 8, .batch = 128, .threads = 2, .waits = true},
    {"work.gets.fetch_add", FETCHES, .batch = 64, .waits = true},
    {"work.gets.with_fetches", GETS | FETCHES, 8, .batch = 256, .waits = true},
    {"work.gets.200", GETS, 200, .batch = 64, .waits = true},
    {"work.gets.200_flushed", GETS, 200, .batch = 256},

    {"work.few_puts.2", PUTS, 8, 64, .batch = 2},
    {"work.few_puts.4", PUTS, 8, .batch = 4},
    {"work.few_puts.8_4_regions", PUTS, 8, 256, .batch = 8, .regions = 4},
    {"work.few_puts.4_8_peers", PUTS, 8, 64, .batch = 4, .peers = 8},
    {"work.few_puts.4_locked", PUTS, 8, 64, .batch = 4, .threads = 1},

    {"work.one_get.100", GETS, 100, .batch = 1, .waits = true},
    {"work.one_get.1000", GETS, 1000, .batch = 1, .waits = true},
    {"work.one_get.to_8k_4_regions", GETS, 100, 8 * KIB, .batch = 1, .regions = 4, .waits = true},
    {"work.one_get.4k_8_peers", GETS, 4 * KIB, .batch = 1, .peers = 8, .waits = true},
    {"work.one_get.32k", GETS, 32 * KIB, .batch = 1, .waits = true},
    {"work.one_get.256k", GETS, 256 * KIB, .batch = 1, .waits = true},

    {"work.blocks.read", GETS, 16 * KIB, .batch = 256, .blocks = true},
    {"work.blocks.read_8_peers", GETS, 16 * KIB, .batch = 256, .peers = 8, .regions = 4, .waits = true, .blocks = true},
    {"work.blocks.write", PUTS, 16 * KIB, .batch = 256, .blocks = true},
    {"work.blocks.write_8_peers", PUTS, 8 * KIB, 24 * KIB, .batch = 256, .peers = 8, .regions = 4, .blocks = true},

    {"computing.one_get", GETS, 8, .batch = 1, .waits = true, .computes = true},
    {"computing.few_puts", PUTS, 8, 256, .batch = 4, .computes = true},
    {"computing.blocks", GETS | PUTS, 32 * KIB, .batch = 1, .blocks = true, .computes = true},
}, *chosen;

static struct operation {
    uint8_t kind, peer, region;
    /* `local` is an offset into `source` for a put, and into a thread's `landing` for a get or fetch. */
    uint32_t offset, local, length;
} script[TABLE_SCRIPT];
/* A power of two. */
static long script_length;

static struct runner {
    _Alignas(128) long done;
    char *landing;
} runners[MOST_THREADS];

/* The regions end to end: first as they start, and last as they should end. Both processes see it. */
static char *model;
static char *source;
static size_t span, region_length;
static int region_count, thread_count;

static uint64_t operand_of(const struct operation *op) { return op->local; }
static char *modelled(const struct operation *op) { return model + op->region * region_length + op->offset; }

static ucs_status_ptr_t atomic(const struct operation *op, ucp_atomic_op_t code, void *reply) {
    uint64_t operand = operand_of(op);
    uint32_t narrow = operand;
    ucp_request_param_t param;
    param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | (reply ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    param.datatype = ucp_dt_make_contig(op->length);
    param.reply_buffer = reply;
    return ucp_atomic_op_nbx(eps[op->peer], code, op->length == 4 ? (void *)&narrow : &operand, 1,
                             regions[op->region].theirs + op->offset, keys[op->peer][op->region], &param);
}

static inline ucs_status_ptr_t post(const struct operation *op, char *landing) {
    static const ucp_atomic_op_t codes[] = {
        [ADD] = UCP_ATOMIC_OP_ADD, [ADD32] = UCP_ATOMIC_OP_ADD, [XOR] = UCP_ATOMIC_OP_XOR, [OR] = UCP_ATOMIC_OP_OR};
    uint64_t remote = regions[op->region].theirs + op->offset;
    ucp_rkey_h key = keys[op->peer][op->region];
    if (op->kind == PUT) return ucp_put_nbx(eps[op->peer], source + op->local, op->length, remote, key, &plain);
    if (op->kind == GET) return ucp_get_nbx(eps[op->peer], landing + op->local, op->length, remote, key, &plain);
    return op->kind == FETCH ? atomic(op, UCP_ATOMIC_OP_ADD, landing + op->local) : atomic(op, codes[op->kind], NULL);
}

static void run_thread(int thread, long steps) {
    struct runner *runner = &runners[thread];
    ucs_status_ptr_t requests[LONGEST_BATCH];
    const int batch = chosen->batch;
    for (; steps > 0; steps--, runner->done += batch) {
        const struct operation *ops = &script[runner->done & (script_length - 1)];
        if (chosen->waits) {
            for (int i = 0; i < batch; i++) requests[i] = post(&ops[i], runner->landing);
            for (int i = 0; i < batch; i++) finish(requests[i]);
        } else {
            for (int i = 0; i < batch; i++) release(post(&ops[i], runner->landing));
            scene.peers == 1 ? flush() : flush_worker();
        }
    }
}

static void run(long steps) { on_threads(run_thread, steps); }

/* Each thread's last batch has brought the right bytes. */
static void check_landings(void) {
    for (const struct runner *runner = runners; runner < runners + thread_count; runner++) {
        for (long i = runner->done - chosen->batch; i < runner->done; i++) {
            const struct operation *op = &script[i % script_length];
            char *landed = runner->landing + op->local;
            if (op->kind == GET) CHECK(memcmp(landed, modelled(op), op->length) == 0);
            /* A word's fetches add up to far less than its random start. */
            if (op->kind == FETCH) CHECK(*(uint64_t *)landed - *(uint64_t *)modelled(op) < UINT32_MAX);
        }
    }
}

static void apply(const struct operation *op, long times) {
    uint64_t *word = (uint64_t *)modelled(op);
    if (op->kind == PUT) memcpy(modelled(op), source + op->local, op->length);
    if (op->kind == ADD || op->kind == FETCH) *word += operand_of(op) * times;
    if (op->kind == ADD32) *(uint32_t *)word += operand_of(op) * times;
    if (op->kind == XOR) *word ^= operand_of(op) * (times % 2);
    if (op->kind == OR) *word |= operand_of(op);
}

static void check_target(long count) {
    for (int i = 0; i < count; i++) CHECK(memcmp(regions[i].mine, model + i * region_length, region_length) == 0);
}

/* Each kind of operation has its own part of a region, so that their order doesn't matter. */
static struct operation draw(void) {
    struct operation op = {.peer = random_between(0, scene.peers - 1), .region = random_between(0, region_count - 1)};
    do op.kind = random_between(PUT, OR); while (!(chosen->kinds & 1 << op.kind));
    op.length = op.kind == ADD32 ? 4 : op.kind > GET ? 8 : chosen->most ? random_between(chosen->least, chosen->most) : chosen->least;
    size_t part = region_length / __builtin_popcount(chosen->kinds), before = __builtin_popcount(chosen->kinds & ((1 << op.kind) - 1));
    size_t alignment = chosen->blocks ? 4096 : op.kind > GET || chosen->least == 8 ? 8 : 1;
    op.offset = before * part + random_between(0, (part - op.length) / alignment) * alignment;
    return op;
}

static void write_script(void) {
    size_t longest = chosen->most ? chosen->most : chosen->least, slot = longest > 8 ? (longest + 7) / 8 * 8 : 8;
    size_t slots = chosen->blocks ? WIDEST / slot : (size_t)chosen->batch;
    size_t periods = chosen->blocks ? WIDEST / PERIOD : 1;
    CHECK(SCRIPT % chosen->batch == 0 && (!chosen->waits || chosen->batch <= LONGEST_BATCH));
    for (long i = 0; i < script_length; i++) {
        struct operation *op = &script[i];
        *op = draw();
        if (op->kind == PUT) op->local = op->offset % PERIOD + PERIOD * random_between(0, periods - 1);
        /* The stride is prime, so that a batch's blocks are scattered and distinct. */
        else if (op->kind == GET || op->kind == FETCH) op->local = (chosen->blocks ? i * 389 : i) % slots * slot;
        else op->local = random_word();
    }
    if (chosen->kinds & PUTS) {
        size_t length = (periods + 1) * PERIOD + longest;
        random_fill(source = zeroed(length), PERIOD);
        for (size_t i = PERIOD; i < length; i++) source[i] = source[i - PERIOD];
    }
    if (chosen->kinds & (GETS | FETCHES))
        for (int thread = 0; thread < thread_count; thread++) runners[thread].landing = zeroed(slots * slot);
}

static void prepare(void) {
    if (me == ORIGIN) {
        write_script();
        return;
    }
    random_fill(model, span);
    for (int i = 0; i < region_count; i++)
        expose(memcpy(zeroed(region_length), model + i * region_length, region_length), region_length);
}

static void drive(void) {
    /* Threads that share a CPU need rounds of several time slices. */
    double round_ns = chosen->computes ? 40e6 : 4e6 * thread_count;
    measure(chosen->name, (struct timing){run, check_landings, chosen->batch * thread_count, round_ns});
    for (long i = 0; i < script_length; i++) {
        long times = thread_count * ((runners[0].done + script_length - 1 - i) / script_length);
        if (times) apply(&script[i], times);
    }
    ask(check_target, region_count);
    answered();
}

void rma_cases(void) {
    model = shared_memory(TABLE);
    EACH(it, cases) {
        if (!wanted(it->name) || (it->computes && !named("computing"))) continue;
        chosen = it;
        span = it->table ? TABLE : it->blocks ? WIDEST : MIB;
        script_length = it->table ? TABLE_SCRIPT : SCRIPT;
        region_count = it->regions ? it->regions : 1;
        region_length = span / region_count;
        thread_count = it->threads ? it->threads : 1;
        uint64_t features = UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64;
        play((struct scene){it->name, features, it->peers, it->threads, .computes = it->computes,
                            .prepare = prepare, .drive = drive});
    }
}
