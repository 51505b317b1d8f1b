/* A program that knows only libpcap: libpcap CASE DEVICE [ARGUMENT]. */
#include <pcap/pcap.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

static char error[PCAP_ERRBUF_SIZE];
static pcap_t *device, *other;
#define LAST_ERROR (device ? pcap_geterr(device) : error)
#include "check.h"

static void count(u_char *total, const struct pcap_pkthdr *header, const u_char *bytes)
{
    CHECK(header->caplen == 50 && header->len == 60 && bytes[23] == 17);
    ++*(int *)total;
}

static pcap_t *open_for_udp(const char *name, int timeout)
{
    struct bpf_program program;
    CHECK((device = pcap_create(name, error)));
    CHECK(pcap_dispatch(device, 1, count, NULL) == PCAP_ERROR_NOT_ACTIVATED);
    CHECK(!pcap_set_snaplen(device, 50) && !pcap_set_timeout(device, timeout));
    CHECK(pcap_activate(device) == 0 && pcap_set_snaplen(device, 9) == PCAP_ERROR_ACTIVATED);
    CHECK(pcap_snapshot(device) == 50 && pcap_datalink(device) == DLT_EN10MB);
    CHECK(pcap_compile(device, &program, "udp and", 1, 0) < 0 && strstr(LAST_ERROR, "syntax"));
    CHECK(!pcap_compile(device, &program, "udp port 9", 1, 0) && !pcap_setfilter(device, &program));
    pcap_freecode(&program);
    return device;
}

static void *break_soon(void *unused)
{
    usleep(50000);
    pcap_breakloop(device);
    return unused;
}

static void break_now(int signal)
{
    (void)signal;
    pcap_breakloop(device);
}

static void quiet(const char *name)
{
    struct pcap_pkthdr *header;
    const u_char *bytes;
    pthread_t breaker;
    open_for_udp(name, 20);
    CHECK(pcap_dispatch(device, -1, count, NULL) == 0 && !pcap_next_ex(device, &header, &bytes));
    pcap_close(device);

    open_for_udp(name, 0);
    CHECK(!pthread_create(&breaker, NULL, break_soon, NULL));
    CHECK(pcap_loop(device, -1, count, NULL) == PCAP_ERROR_BREAK && !pthread_join(breaker, NULL));
    signal(SIGALRM, break_now);
    ualarm(50000, 0);
    CHECK(pcap_dispatch(device, -1, count, NULL) == PCAP_ERROR_BREAK);
    CHECK(!pcap_setnonblock(device, 1, error) && pcap_getnonblock(device, error) == 1);
    CHECK(pcap_dispatch(device, -1, count, NULL) == 0);
}

static void shift_and_break(u_char *unused, const struct pcap_pkthdr *header, const u_char *bytes)
{
    CHECK(!unused && bytes && header->ts.tv_sec > 0);
    ((struct pcap_pkthdr *)header)->ts.tv_sec = 0;
    pcap_breakloop(device);
}

/* Neither a break at the last packet nor a changed header has an effect on the next call. */
static void afresh(const char *name)
{
    open_for_udp(name, 0);
    for (int call = 0; call < 3; call++)
        CHECK(pcap_loop(device, 1, shift_and_break, NULL) == PCAP_ERROR_BREAK);
    int total = 0;
    CHECK(pcap_loop(device, 1, count, (u_char *)&total) == 0 && total == 1);
}

/* One packet for each wake-up, so the descriptor has to stay readable while there are more. */
static void with_epoll(const char *name, int expected)
{
    struct epoll_event event = {.events = EPOLLIN};
    struct pcap_stat stats;
    int total = 0, epoll = epoll_create1(0);
    CHECK(!pcap_setnonblock(open_for_udp(name, 0), 1, error));
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, pcap_get_selectable_fd(device), &event));
    fputs("ready\n", stderr);
    while (total < expected)
        CHECK(epoll_wait(epoll, &event, 1, -1) == 1 &&
              pcap_dispatch(device, 1, count, (u_char *)&total) >= 0);
    /* It never ends if the descriptor stays readable. */
    while (epoll_wait(epoll, &event, 1, 100) > 0)
        CHECK(pcap_dispatch(device, 1, count, NULL) == 0);
    CHECK(!pcap_stats(device, &stats) && (int)stats.ps_recv == expected && stats.ps_drop == 0);
}

/* Reads nothing until SIGINT, so that the ring overflows. */
static void overflow(const char *name)
{
    struct pcap_stat stats;
    sigset_t go;
    int total = 0, signal;
    sigemptyset(&go);
    sigaddset(&go, SIGINT);
    sigprocmask(SIG_BLOCK, &go, NULL);
    open_for_udp(name, 300);
    fputs("ready\n", stderr);
    sigwait(&go, &signal);
    while (pcap_dispatch(device, -1, count, (u_char *)&total) > 0)
        ;
    CHECK(!pcap_stats(device, &stats));
    printf("{\"read\": %d, \"received\": %u, \"dropped\": %u}\n", total, stats.ps_recv, stats.ps_drop);
}

static void pass(u_char *to, const struct pcap_pkthdr *header, const u_char *bytes)
{
    CHECK(pcap_inject((pcap_t *)to, bytes, header->caplen) == (int)header->caplen);
}

static void *backward(void *unused)
{
    struct pcap_pkthdr *header;
    const u_char *bytes;
    while (pcap_next_ex(other, &header, &bytes) == 1)
        CHECK(pcap_sendpacket(device, bytes, header->caplen) == 0);
    return unused;
}

/* Each thread injects where the other one sleeps. */
static void both_ways(const char *left, const char *right)
{
    static const u_char too_long[9000];
    pthread_t thread;
    CHECK((other = pcap_open_live(right, 65535, 1, 0, error)));
    CHECK((device = pcap_open_live(left, 65535, 1, 0, error)));
    CHECK(pcap_inject(device, too_long, sizeof too_long) < 0 && strstr(LAST_ERROR, "too long"));
    CHECK(!pthread_create(&thread, NULL, backward, NULL));
    signal(SIGINT, break_now);
    fputs("ready\n", stderr);
    CHECK(pcap_loop(device, -1, pass, (u_char *)other) == PCAP_ERROR_BREAK);
    pcap_breakloop(other);
    CHECK(!pthread_join(thread, NULL));
    pcap_close(other);
}

/* Opens the port, and reads it only after a helper has come and gone, in a grandchild. */
static void as_daemon(const char *name, int packets)
{
    int total = 0, status;
    open_for_udp(name, 100);
    if (fork() == 0)
        exit(0);
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(daemon(1, 1) == 0);
    if (fork() > 0)
        exit(0);
    alarm(30);
    CHECK(!strncmp(name, "pipe:", 5) || setuid(65534) == 0);
    CHECK(pcap_get_selectable_fd(device) >= 0);
    fputs("detached\n", stderr);
    CHECK(pcap_loop(device, packets, count, (u_char *)&total) == 0);
    fprintf(stderr, "read %d\n", total);
}

/* Once the parent has gone on with a port, its child is refused. */
static void parent_first(const char *name)
{
    int go[2], status, total = 0;
    char byte;
    open_for_udp(name, 1);
    CHECK(pipe(go) == 0);
    if (fork() == 0)
        exit(read(go[0], &byte, 1) != 1 || pcap_dispatch(device, 1, count, NULL) != PCAP_ERROR);
    CHECK(pcap_dispatch(device, 1, count, (u_char *)&total) == 0 && write(go[1], "x", 1) == 1);
    CHECK(wait(&status) > 0 && status == 0 && pcap_dispatch(device, 1, count, (u_char *)&total) == 0);
}

/* A helper that closes its inherited handle leaves the port with a parent that is in the middle of a batch. */
static void helper_closes(const char *name)
{
    int status, total = 0;
    open_for_udp(name, 100);
    CHECK(pcap_loop(device, 1, count, (u_char *)&total) == 0);
    if (fork() == 0) {
        pcap_close(device);
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0 && pcap_loop(device, 1000, count, (u_char *)&total) == 0);
}

int main(int argc, char **argv)
{
    CHECK(argc >= 3);
    if (!strcmp(argv[1], "quiet"))
        quiet(argv[2]);
    else if (!strcmp(argv[1], "afresh"))
        afresh(argv[2]);
    else if (!strcmp(argv[1], "epoll"))
        with_epoll(argv[2], atoi(argv[3]));
    else if (!strcmp(argv[1], "daemon"))
        as_daemon(argv[2], atoi(argv[3]));
    else if (!strcmp(argv[1], "parent_first"))
        parent_first(argv[2]);
    else if (!strcmp(argv[1], "helper_closes"))
        helper_closes(argv[2]);
    else if (!strcmp(argv[1], "overflow"))
        overflow(argv[2]);
    else
        both_ways(argv[2], argv[3]);
    pcap_close(device);
    return 0;
}
