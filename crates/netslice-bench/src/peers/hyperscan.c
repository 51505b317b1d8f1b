/* Hyperscan in block mode on the TCP payloads of a capture, all in memory. Only the scan is timed.
 * Usage: hyperscan PATTERNS CAPTURE. Prints Gbit/s of payload, and the number of matches. */
#include <fcntl.h>
#include <hs/hs.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>

enum { MAX_PATTERNS = 10000, FILE_HEADER = 24, RECORD_HEADER = 16, HEADERS = 54 };

static char lines[MAX_PATTERNS][64];
static const char *patterns[MAX_PATTERNS];
static size_t lens[MAX_PATTERNS];
static unsigned flags[MAX_PATTERNS], ids[MAX_PATTERNS];

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int found(unsigned id, unsigned long long from, unsigned long long to, unsigned kind, void *matches)
{
    (void)id, (void)from, (void)to, (void)kind;
    ++*(long *)matches;
    return 0;
}

int main(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "--version") == 0)
        return printf("Hyperscan %s\n", hs_version()) < 0;
    FILE *list = count == 3 ? fopen(arguments[1], "r") : NULL;
    const int file = list ? open(arguments[2], O_RDONLY) : -1;
    struct stat status;
    if (fstat(file, &status) != 0)
        return 2;
    unsigned n = 0;
    for (; n < MAX_PATTERNS && fgets(lines[n], sizeof lines[n], list); n++) {
        patterns[n] = lines[n];
        lens[n] = strcspn(lines[n], "\n");
        ids[n] = n;
    }
    hs_database_t *database;
    hs_compile_error_t *error;
    hs_scratch_t *scratch = NULL;
    const char *bytes = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (bytes == MAP_FAILED ||
        hs_compile_lit_multi(patterns, flags, ids, lens, n, HS_MODE_BLOCK, NULL, &database, &error) ||
        hs_alloc_scratch(database, &scratch))
        return 1;
    long matches = 0, payload = 0;
    const double start = now();
    for (off_t at = FILE_HEADER; at < status.st_size;) {
        uint32_t len;
        memcpy(&len, bytes + at + 8, sizeof len);
        at += RECORD_HEADER;
        if (len > HEADERS && hs_scan(database, bytes + at + HEADERS, len - HEADERS, 0, scratch, found, &matches))
            return 1;
        payload += len - HEADERS;
        at += len;
    }
    printf("%f %ld\n", 8.0 * payload / (now() - start) / 1e9, matches);
    return 0;
}
