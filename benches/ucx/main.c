/* Timings through the UCP C API, so that one binary measures any libucp.so.0. `compare` builds and runs it.
 *
 *   LD_PRELOAD=libucp.so UCX_TLS=sm UCX_NET_DEVICES=lo target/ucp_bench [PREFIX-OR-GLOB...]
 *
 * It prints a line per round: the case, nanoseconds per operation, and the bare cache-line round trip
 * just after, which shows how far apart a hypervisor had put the two CPUs. Every case checks its bytes.
 *
 *   idle, alloc, heap, scale   One operation over and over, to allocated or registered memory (basic.c)
 *   floor                      The same work with no library
 *   work                       Access patterns of real programs, on heap memory (rma.c, keys.c, messages.c)
 *   tag                        Tagged messages and matching (messages.c, matching.c)
 *   computing                  Gets and puts whose target hardly polls; only when named (rma.c)
 *   sweep                      Every size, at aligned and odd addresses; only when named (basic.c)
 *   growth                     Costs as endpoints, regions and flushes multiply; only when named (growth.c)
 */
#include "bench.h"

#include <fnmatch.h>

static char **patterns;

__attribute__((weak)) bool offered(const char *name) { return (void)name, true; }

bool wanted(const char *name) {
    if (!offered(name)) return false;
    for (char **pattern = patterns; *pattern; pattern++)
        if (strncmp(name, *pattern, strlen(*pattern)) == 0 || fnmatch(*pattern, name, 0) == 0) return true;
    return *patterns == NULL;
}

bool named(const char *family) {
    for (char **pattern = patterns; *pattern; pattern++)
        if (strncmp(*pattern, family, strlen(family)) == 0) return true;
    return false;
}

int main(int argc, char **argv) {
    (void)argc;
    patterns = argv + 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    basic_cases();
    rma_cases();
    key_cases();
    message_cases();
    matching_cases();
    if (named("sweep")) sweep_cases();
    if (named("growth") && offered("growth")) growth_cases();
    return failed_scenes > 0;
}
