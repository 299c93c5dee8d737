/* Calls each form through UCX's own header, between two workers over TCP. It runs on UCX too, so it
 * checks our reading of the header as well as our signatures. */
#include "check.h"

#include <poll.h>
#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition) while (!(condition)) ucp_worker_progress(origin), ucp_worker_progress(target)

enum { LARGE = 16 << 20, MESSAGE_ID = 7, FRESH = 100 };

static ucp_context_h context;
static ucp_worker_h origin, target;
static ucp_ep_h ep;
static ucp_rkey_h key;
static uint64_t words[2], base;
static char large[LARGE], copy[LARGE];
static const ucp_request_param_t plain;

static int initialised, cleaned_up, calls;
static ucs_status_t last_status;

static void init_request(void *request) { *(int *)request = FRESH, initialised++; }
static void clean_up_request(void *request) { CHECK(*(int *)request >= FRESH); cleaned_up++; }
static void note(void *request, ucs_status_t status) { CHECK(request); calls++, last_status = status; }
static void note_nbx(void *request, ucs_status_t status, void *data) { CHECK(data == &calls); note(request, status); }
static void ignore_failure(void *data, ucp_ep_h failed, ucs_status_t status) { (void)data, (void)failed, (void)status; }

static ucp_request_param_t noted(uint32_t more) {
    uint32_t mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | more;
    return (ucp_request_param_t){.op_attr_mask = mask, .cb.send = note_nbx, .user_data = &calls};
}

static ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

static void flush(void) { OK(finish(ucp_ep_flush_nbx(ep, &plain))); }

static ucp_ep_h connect_to_target(ucp_err_handling_mode_t mode) {
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode = mode,
        .err_handler.cb = ignore_failure,
    };
    ucp_address_t *address;
    size_t length;
    ucp_ep_h made;
    OK(ucp_worker_get_address(target, &address, &length));
    params.address = address;
    OK(ucp_ep_create(origin, &params, &made));
    ucp_worker_release_address(target, address);
    return made;
}

static void puts_and_gets(void) {
    uint64_t values[] = {1, 2, 3}, back = 0;
    CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(ep, &values[0], 8, base, key)));
    OK(finish(ucp_ep_flush_nb(ep, 0, note)));
    CHECK(words[0] == 1);
    OK(finish(ucp_put_nb(ep, &values[1], 8, base, key, note)));
    OK(finish(ucp_worker_flush_nb(origin, 0, note)));
    CHECK(ucp_get_nbi(ep, &back, 8, base, key) == UCS_INPROGRESS);
    OK(finish(ucp_worker_flush_nbx(origin, &plain)));
    CHECK(back == 2);
    OK(finish(ucp_put_nbx(ep, &values[2], 8, base + 8, key, &plain)));
    flush();
    OK(finish(ucp_get_nb(ep, &back, 8, base + 8, key, note)));
    CHECK(back == 3);
    CHECK(ucp_put_nbx(ep, NULL, 0, 0, NULL, &plain) == NULL);
    void *pointer;
    CHECK(ucp_rkey_ptr(key, base, &pointer) == UCS_ERR_UNREACHABLE);
}

/* A compare-swap compares with its operand, and takes the new value from the place for its result. */
static void atomics(void) {
    uint64_t operand = 5, result = 6;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    words[0] = 0;
    CHECK(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &operand, 1, base, key, &param) == NULL);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = &result;
    OK(finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_CSWAP, &operand, 1, base, key, &param)));
    CHECK(result == 5 && words[0] == 6);
    result = 9;
    OK(finish(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_CSWAP, 6, &result, 8, base, key, note)));
    CHECK(result == 6 && words[0] == 9);
    OK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_XOR, 3, 4, base, key));
    OK(ucp_atomic_add64(ep, 1ul << 32, base, key));
    flush();
    CHECK(words[0] == (1ul << 32 | 10));
}

static void requests(void) {
    uint64_t back[2] = {0};
    ucp_request_param_t param = noted(0);
    calls = 0;
    ucp_request_free(ucp_get_nbx(ep, &back[0], 8, base, key, &param));
    flush();
    CHECK(back[0] == words[0] && calls == 0);
    ucp_request_release(ucp_get_nbx(ep, &back[1], 8, base, key, &param));
    flush();
    CHECK(back[1] == words[0] && calls == 1);

    param = noted(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    int *request = ucp_put_nbx(ep, back, 8, base, key, &param);
    CHECK(UCS_PTR_IS_PTR(request) && *request == FRESH);
    OK(finish(request));
    CHECK(calls == 2);

    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    char *room = malloc(attr.request_size);
    param = noted(UCP_OP_ATTR_FIELD_REQUEST);
    param.request = room + attr.request_size;
    CHECK(ucp_get_nbx(ep, back, 8, base, key, &param) == param.request);
    UNTIL(ucp_request_check_status(param.request) == UCS_OK);
    CHECK(calls == 3);
    free(room);
}

static struct {
    void *data;
    size_t length;
    ucp_am_recv_param_t param;
} arrival;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    CHECK(arg == &arrival && header_length == 4 && memcmp(header, "head", 4) == 0);
    arrival.data = data, arrival.length = length, arrival.param = *param;
    return UCS_INPROGRESS;
}

/* Sends a message, and waits for it to arrive. */
static ucs_status_ptr_t post(ucp_ep_h to, const void *data, size_t count, ucp_datatype_t type, uint32_t flags) {
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS, .datatype = type, .flags = flags};
    arrival.data = NULL;
    ucs_status_ptr_t request = ucp_am_send_nbx(to, MESSAGE_ID, "head", 4, data, count, &param);
    CHECK(!UCS_PTR_IS_ERR(request));
    UNTIL(arrival.data);
    return request;
}

static void messages(void) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID, .flags = UCP_AM_FLAG_PERSISTENT_DATA, .cb = keep, .arg = &arrival};
    OK(ucp_worker_set_am_recv_handler(origin, &handler));
    OK(ucp_worker_set_am_recv_handler(target, &handler));

    ucp_dt_iov_t pieces[] = {{"pi", 2}, {"ng", 2}};
    OK(finish(post(ep, pieces, 2, ucp_dt_make_iov(), UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY)));
    CHECK(arrival.param.recv_attr == (UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
    CHECK(arrival.length == 4 && memcmp(arrival.data, "ping", 4) == 0);
    ucp_am_data_release(target, arrival.data);

    memset(large, 7, LARGE);
    ucs_status_ptr_t sending = post(arrival.param.reply_ep, large, LARGE, ucp_dt_make_contig(1), UCP_AM_SEND_FLAG_RNDV);
    CHECK(arrival.param.recv_attr == UCP_AM_RECV_ATTR_FLAG_RNDV && arrival.length == LARGE);
    OK(finish(ucp_am_recv_data_nbx(origin, arrival.data, copy, LARGE, &plain)));
    OK(finish(sending));
    CHECK(memcmp(large, copy, LARGE) == 0);
}

static void wake_up(void) {
    struct pollfd wanted = {.events = POLLIN};
    OK(ucp_worker_get_efd(target, &wanted.fd));
    UNTIL(ucp_worker_arm(target) == UCS_OK);
    OK(ucp_worker_signal(target));
    CHECK(poll(&wanted, 1, 10000) == 1 && ucp_worker_arm(target) == UCS_ERR_BUSY);
    UNTIL(ucp_worker_arm(target) == UCS_OK);
    OK(ucp_atomic_add64(ep, 1, base, key));
    while (ucp_worker_progress(origin)) {}
    OK(ucp_worker_wait(target));
    flush();
}

static void closes(void) {
    ucp_ep_h doomed = connect_to_target(UCP_ERR_HANDLING_MODE_PEER);
    ucp_request_param_t param = noted(UCP_OP_ATTR_FIELD_FLAGS);
    param.flags = UCP_AM_SEND_FLAG_EAGER;
    ucs_status_ptr_t sending = ucp_am_send_nbx(doomed, MESSAGE_ID, "head", 4, large, LARGE, &param);
    calls = 0;
    param = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    OK(finish(ucp_ep_close_nbx(doomed, &param)));
    CHECK(calls == 1 && last_status == UCS_ERR_CANCELED && finish(sending) == UCS_ERR_CANCELED);

    words[0] = 0;
    OK(ucp_atomic_add64(ep, 1, base, key));
    ucp_rkey_destroy(key);
    OK(finish(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH)));
    CHECK(words[0] == 1);
}

int main(void) {
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                      UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
        .request_size = sizeof(int), .request_init = init_request, .request_cleanup = clean_up_request};
    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &origin));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &target));
    ep = connect_to_target(UCP_ERR_HANDLING_MODE_NONE);

    ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = words, .length = sizeof words};
    ucp_mem_h memory;
    void *packed;
    size_t length;
    OK(ucp_mem_map(context, &mapping, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    OK(ucp_ep_rkey_unpack(ep, packed, &key));
    ucp_rkey_buffer_release(packed);
    base = (uintptr_t)words;

    puts_and_gets();
    atomics();
    requests();
    messages();
    wake_up();
    closes();

    ucp_worker_destroy(origin);
    ucp_worker_destroy(target);
    OK(ucp_mem_unmap(context, memory));
    ucp_cleanup(context);
    CHECK(initialised > 0 && cleaned_up == initialised);
    if (getenv("LD_PRELOAD")) check_library();
    printf("passed on version %s\n", ucp_get_version_string());
    return 0;
}
