/* The UCP calls of the put, get and tag cases, on libfabric, so that it runs the same work and checks.
 * It is linked into the benchmark with -flto, and so adds no call of its own.
 *
 * libfabric has no flush, and runtimes make one in either of two ways. FABRIC_FLUSH=read orders reads
 * after writes, and reads a byte back. FABRIC_FLUSH=delivery has each write complete at its target.
 * A flush blocks here, as the benchmark waits for each at once. FI_PROVIDER chooses the provider.
 */
#include "../bench.h"

#include <fnmatch.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define RETRY(call) do { ssize_t result; while ((result = (call)) == -FI_EAGAIN) progress(); CHECK(result == 0); } while (0)

enum { ADDRESS = 256, BATCH = 64 };

struct ucp_context { struct fi_info *info; struct fid_domain *domain; };
struct ucp_mem { struct fid_mr *mr; void *address; };
struct ucp_rkey { uint64_t key, origin; };

struct ucp_worker {
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_av *av;
    char address[ADDRESS];
    long transfers;
    struct ucp_ep *written;
};

struct ucp_ep {
    ucp_worker_h worker;
    fi_addr_t peer;
    /* While it has unflushed writes: where the last one went, and the next such endpoint. */
    ucp_rkey_h key;
    uint64_t remote;
    struct ucp_ep *next;
    char read_back;
};

struct request {
    struct fi_context2 theirs;
    bool done, released, is_transfer;
    ucp_tag_recv_nbx_callback_t callback;
    void *user_data;
    struct request *next;
};

static struct request *spare;
static bool by_reading;
static size_t inject_size;

bool offered(const char *name) {
    const char *never[] = {"*fetch*", "*_locked", "*_threads", "*_multi_send", "*_long"};
    const char *kinds[] = {"work.*puts.*", "work.*get*", "work.blocks.*", "tag.pingpong.*", "tag.stream.*", "heap.*", "sweep.heap.*"};
    bool is_kind = false;
    EACH(it, never) if (fnmatch(*it, name, 0) == 0) return false;
    EACH(it, kinds) is_kind |= fnmatch(*it, name, 0) == 0;
    return is_kind;
}

static struct request *new_request(ucp_worker_h transferring) {
    struct request *request = spare;
    if (request) spare = request->next;
    else CHECK(request = malloc(sizeof *request));
    request->done = request->released = false;
    request->is_transfer = transferring;
    request->callback = NULL;
    if (transferring) transferring->transfers++;
    return request;
}

void ucp_request_free(void *handle) {
    struct request *request = handle;
    request->released = true;
    if (request->done) request->next = spare, spare = request;
}

ucs_status_t ucp_request_check_status(void *request) { return ((struct request *)request)->done ? UCS_OK : UCS_INPROGRESS; }

unsigned ucp_worker_progress(ucp_worker_h worker) {
    struct fi_cq_tagged_entry entries[BATCH];
    ssize_t count = fi_cq_read(worker->cq, entries, BATCH);
    if (count == -FI_EAGAIN) return 0;
    CHECK(count >= 0);
    for (struct fi_cq_tagged_entry *entry = entries; entry < entries + count; entry++) {
        struct request *request = entry->op_context;
        request->done = true;
        worker->transfers -= request->is_transfer;
        if (request->released) ucp_request_free(request);
        else if (request->callback)
            request->callback(request, UCS_OK, &(ucp_tag_recv_info_t){entry->tag, entry->len}, request->user_data);
    }
    return count;
}

ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *out) {
    (void)major, (void)minor, (void)config;
    static struct ucp_context made;
    const char *way = getenv("FABRIC_FLUSH");
    bool tags = params->features & UCP_FEATURE_TAG;
    struct fi_info *hints = fi_allocinfo();
    struct fid_fabric *fabric;
    by_reading = way && strcmp(way, "read") == 0;
    hints->caps = tags ? FI_TAGGED : FI_RMA;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = tags ? FI_ORDER_SAS : by_reading ? FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW : 0;
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &made.info) == 0);
    CHECK(fi_fabric(made.info->fabric_attr, &fabric, NULL) == 0 && fi_domain(fabric, made.info, &made.domain, NULL) == 0);
    inject_size = made.info->tx_attr->inject_size;
    *out = &made;
    return UCS_OK;
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *out) {
    ucp_worker_h worker = *out = zeroed(sizeof *worker);
    size_t length = ADDRESS;
    CHECK(params->thread_mode == UCS_THREAD_MODE_SINGLE);
    CHECK(fi_cq_open(context->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &worker->cq, NULL) == 0);
    CHECK(fi_av_open(context->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &worker->av, NULL) == 0);
    CHECK(fi_endpoint(context->domain, context->info, &worker->ep, NULL) == 0);
    CHECK(fi_ep_bind(worker->ep, &worker->cq->fid, FI_TRANSMIT | FI_RECV) == 0 && fi_ep_bind(worker->ep, &worker->av->fid, 0) == 0);
    CHECK(fi_enable(worker->ep) == 0 && fi_getname(&worker->ep->fid, worker->address, &length) == 0);
    return UCS_OK;
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr) {
    attr->thread_mode = UCS_THREAD_MODE_SINGLE;
    attr->address = (ucp_address_t *)worker->address;
    attr->address_length = ADDRESS;
    return UCS_OK;
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *out) {
    ucp_ep_h ep = *out = zeroed(sizeof *ep);
    ep->worker = worker;
    CHECK(fi_av_insert(worker->av, params->address, 1, &ep->peer, 0, NULL) == 1);
    return UCS_OK;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *out) {
    static uint64_t serial;
    ucp_mem_h memory = *out = zeroed(sizeof *memory);
    memory->address = params->address ? params->address : zeroed(params->length);
    CHECK(fi_mr_reg(context->domain, memory->address, params->length, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, ++serial, 0, &memory->mr, NULL) == 0);
    return UCS_OK;
}

ucs_status_t ucp_mem_query(const ucp_mem_h memory, ucp_mem_attr_t *attr) {
    attr->address = memory->address;
    return UCS_OK;
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memory, void **packed, size_t *length) {
    bool by_address = context->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    ucp_rkey_h key = *packed = zeroed(*length = sizeof *key);
    *key = (struct ucp_rkey){fi_mr_key(memory->mr), by_address ? 0 : (uintptr_t)memory->address};
    return UCS_OK;
}

void ucp_rkey_buffer_release(void *packed) { free(packed); }
void ucp_rkey_destroy(ucp_rkey_h key) { free(key); }

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *packed, ucp_rkey_h *out) {
    (void)ep;
    *out = memcpy(malloc(sizeof **out), packed, sizeof **out);
    return UCS_OK;
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *bytes, size_t length, uint64_t remote, ucp_rkey_h key, const ucp_request_param_t *param) {
    (void)param;
    ucp_worker_h worker = ep->worker;
    bool is_copied = length <= inject_size;
    if (by_reading) {
        if (ep->key == NULL) ep->next = worker->written, worker->written = ep;
        ep->key = key, ep->remote = remote;
    }
    if (by_reading && is_copied) {
        RETRY(fi_inject_write(worker->ep, bytes, length, ep->peer, remote - key->origin, key->key));
        return NULL;
    }
    struct request *request = new_request(worker);
    struct fi_msg_rma write = {.msg_iov = &(struct iovec){(void *)bytes, length}, .iov_count = 1, .addr = ep->peer, .context = request,
                               .rma_iov = &(struct fi_rma_iov){remote - key->origin, length, key->key}, .rma_iov_count = 1};
    RETRY(fi_writemsg(worker->ep, &write, FI_COMPLETION | (by_reading ? FI_INJECT_COMPLETE : FI_DELIVERY_COMPLETE) | (is_copied ? FI_INJECT : 0)));
    request->released = is_copied;
    return is_copied ? NULL : request;
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *bytes, size_t length, uint64_t remote, ucp_rkey_h key, const ucp_request_param_t *param) {
    (void)param;
    struct request *request = new_request(ep->worker);
    RETRY(fi_read(ep->worker->ep, bytes, length, NULL, ep->peer, remote - key->origin, key->key, request));
    return request;
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param) {
    for (ucp_ep_h ep; (ep = worker->written); worker->written = ep->next, ep->key = NULL)
        ucp_request_free(ucp_get_nbx(ep, &ep->read_back, 1, ep->remote, ep->key, param));
    while (worker->transfers) progress();
    return NULL;
}

/* The cases flush an endpoint only when it is their worker's only busy one. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param) { return ucp_worker_flush_nbx(ep->worker, param); }

ucs_status_t ucp_worker_fence(ucp_worker_h worker) {
    if (!by_reading) ucp_worker_flush_nbx(worker, &plain);
    return UCS_OK;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *bytes, size_t length, ucp_tag_t tag, const ucp_request_param_t *param) {
    (void)param;
    if (length <= inject_size) {
        RETRY(fi_tinject(ep->worker->ep, bytes, length, ep->peer, tag));
        return NULL;
    }
    struct request *request = new_request(NULL);
    RETRY(fi_tsend(ep->worker->ep, bytes, length, NULL, ep->peer, tag, request));
    return request;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *bytes, size_t length, ucp_tag_t tag, ucp_tag_t mask, const ucp_request_param_t *param) {
    struct request *request = new_request(NULL);
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_CALLBACK) request->callback = param->cb.recv, request->user_data = param->user_data;
    RETRY(fi_trecv(worker->ep, bytes, length, NULL, FI_ADDR_UNSPEC, tag, ~mask, request));
    return request;
}

/* Only the cases that aren't offered make these calls. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t code, const void *operand, size_t count, uint64_t remote,
                                   ucp_rkey_h key, const ucp_request_param_t *param) { abort(); }
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length, const void *bytes,
                                 size_t length, const ucp_request_param_t *param) { abort(); }
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data, void *into, size_t length, const ucp_request_param_t *param) { abort(); }
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const ucp_am_handler_param_t *param) { abort(); }
ucs_status_t ucp_worker_wait(ucp_worker_h worker) { abort(); }
