/* What the client programs share. */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(ok)                                                         \
    do {                                                                  \
        if (!(ok)) {                                                      \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #ok); \
            exit(1);                                                      \
        }                                                                 \
    } while (0)

static int count_libucp(struct dl_phdr_info *object, size_t size, void *count) {
    (void)size;
    if (strstr(object->dlpi_name, "/libucp.so")) {
        const char *preloaded = getenv("LD_PRELOAD");
        CHECK(preloaded && strcmp(object->dlpi_name, preloaded) == 0);
        ++*(int *)count;
    }
    return 0;
}

/* The preloaded libucp is the only one in this process. */
static inline void check_library(void) {
    int count = 0;
    dl_iterate_phdr(count_libucp, &count);
    CHECK(count == 1);
}
