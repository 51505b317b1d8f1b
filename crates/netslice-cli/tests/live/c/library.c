/* What the examples leave out of libnetslice: library CASE [ARGUMENT...]. */
#define _GNU_SOURCE
#include <netslice.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define LAST_ERROR netslice_error()
#include "check.h"

/* UDP from 198.18.0.1 to port 9 of 198.19.0.2, with no addresses of Ethernet and wrong checksums. */
static uint8_t datagram[60] = {[12] = 8, 0, 0x45, 0, 0, 46, 0, 0, 0, 0, 64, 17, 1, 1, 198, 18, 0,
                               1,        198, 19, 0, 2, 0,  9, 0, 9, 0, 26, 1,  1};

static netslice_slice *open_ports(const char *const *names, size_t count, unsigned flags)
{
    netslice_ports *ports;
    netslice_slice *slice, *again;
    CHECK(netslice_ports_open(&ports, names, count, "--slices 1 --batch 64", flags) == 1);
    CHECK(netslice_open(&slice, ports, 0) == 0);
    CHECK(netslice_open(&again, ports, 0) == NETSLICE_EFAIL && !again);
    CHECK(netslice_read((netslice_slice *)ports, NULL, 0, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_ports_close(ports) == 0);
    return slice;
}

static struct netslice_account close_whole(netslice_slice *slice)
{
    struct netslice_account all;
    CHECK(netslice_close(slice, &all) == 0 && all.held == 0);
    CHECK(all.received + all.created == all.sent + all.consumed + all.dropped);
    return all;
}

static void misuse(void)
{
    netslice_ports *ports;
    const char *names[] = {"null:", "nul:"};
    CHECK(netslice_ports_open(&ports, names, 2, NULL, 0) == NETSLICE_EFAIL && !ports);
    CHECK(strstr(LAST_ERROR, "unknown kind of port"));
    CHECK(netslice_ports_open(&ports, names, 1, "--bach 2", 0) < 0 && strstr(LAST_ERROR, "--bach"));
    CHECK(netslice_ports_open(&ports, names, 1, NULL, 64) == NETSLICE_EMISUSE);
    CHECK(netslice_ports_open(NULL, names, 1, NULL, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_release(NULL) == NETSLICE_EMISUSE && netslice_now_ns(NULL) == 0);

    netslice_slice *slice = open_ports(names, 1, 0);
    struct netslice_frame *frames;
    uint8_t bytes[20];
    struct netslice_packet packet = {.data = bytes, .capacity = sizeof bytes};
    CHECK(netslice_read(slice, &packet, 1, 0) == 1 && packet.flags == NETSLICE_TRUNCATED);
    CHECK(packet.length == 20 && netslice_write(slice, &packet, 1, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_recv(slice, bytes, sizeof bytes, NULL, 0) == 60);
    CHECK(netslice_send(slice, datagram, 60, 1, 0, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_send(slice, datagram, 60, NETSLICE_ROUTED, 0, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_send(slice, datagram, 1 << 20, 0, 0, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_borrow(slice, &frames, 0) == 62);
    CHECK(netslice_borrow(slice, &frames, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_resize(slice, frames + 62, 0, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_resize(slice, frames, -31, -30) == NETSLICE_EMISUSE);
    CHECK(netslice_resize(slice, frames, 5000, 4) == NETSLICE_EFAIL && frames->length == 60);
    CHECK(netslice_resize(slice, frames, 4, -10) == 0 && frames->length == 54);
    CHECK(frames->data[4 + 12] == 8);
    frames[0].to = NETSLICE_TO(0) | NETSLICE_TO(5);
    frames[1].to = NETSLICE_CONSUME;
    CHECK(netslice_release(slice) == 0 && netslice_resize(slice, frames, 0, 0) < 0);
    cpu_set_t cpus;
    CHECK(!netslice_cpus(slice, NETSLICE_K_PEER, sizeof cpus, &cpus) && CPU_COUNT(&cpus) > 0);
    CHECK(netslice_cpus(slice, NETSLICE_U_PEER, 0, &cpus) == NETSLICE_EMISUSE);
    struct netslice_account all = close_whole(slice);
    CHECK(all.received == 64 && all.sent == 1 && all.consumed == 3 && all.dropped == 61);
}

static void helpers(void)
{
    CHECK(netslice_checksum("\x00\x01\xf2\x03\xf4\xf5\xf6\xf7", 8) == 0x220d); /* RFC 1071 §3 */
    CHECK(netslice_checksum_update(0xdd2f, 0x5555, 0x3285) == 0);              /* RFC 1624 §4 */
    CHECK(!netslice_fix_checksums(datagram, 60) && !netslice_checksum(datagram + 14, 20));
    CHECK(netslice_fix_checksums(datagram, 30) == NETSLICE_EFAIL);

    netslice_lpm *table;
    const uint8_t *host = datagram + 30, ipv6[16] = {0x20, 1, 0xd, 0xb8};
    CHECK(!netslice_lpm_new(&table) && netslice_lpm_lookup(table, host, 4) == 0);
    CHECK(!netslice_lpm_add(table, "198.19.0.0/30", 2) && !netslice_lpm_add(table, "198.18.0.0/15", 1));
    CHECK(!netslice_lpm_add(table, "2001:db8::/32", 3) && netslice_lpm_lookup(table, ipv6, 16) == 3);
    CHECK(netslice_lpm_lookup(table, host, 4) == 2 && netslice_lpm_remove(table, "198.19.0.0/30") == 1);
    CHECK(netslice_lpm_lookup(table, host, 4) == 1 && netslice_lpm_remove(table, "198.19.0.0/30") == 0);
    CHECK(netslice_lpm_add(table, "198.18/40", 1) < 0 && netslice_lpm_add(table, "::/0", 0) < 0);
    CHECK(netslice_lpm_lookup(table, host, 5) == NETSLICE_EMISUSE && !netslice_lpm_free(table));
}

static void ignore(int signal)
{
    (void)signal;
}

static void waiting(const char *pipe)
{
    netslice_slice *reader = open_ports(&pipe, 1, 0);
    struct pollfd readable = {netslice_fd(reader), POLLIN, 0};
    uint8_t bytes[60];
    CHECK(netslice_recv(reader, bytes, 60, NULL, 20) == 0);
    CHECK(!netslice_interrupt(reader) && netslice_recv(reader, bytes, 60, NULL, -1) == NETSLICE_EINTR);
    signal(SIGALRM, ignore);
    ualarm(20000, 20000);
    CHECK(netslice_recv(reader, bytes, 60, NULL, -1) == NETSLICE_EINTR);
    ualarm(0, 0);

    /* Nobody reads, so the pipe fills up. All that it has taken then comes, in order. */
    netslice_slice *writer = open_ports(&pipe, 1, NETSLICE_SEND_ONLY);
    int sent = 0, port = -1;
    while (netslice_send(writer, datagram, 60, 0, 0, sent ? 0 : -1) == 60)
        datagram[59] = ++sent;
    CHECK(sent >= 1024);
    for (int read = 0; read < sent - 1;) {
        CHECK(poll(&readable, 1, -1) == 1);
        if (netslice_recv(reader, bytes, 60, &port, 0) == 60)
            CHECK(port == 0 && bytes[59] == (uint8_t)read++);
    }
    CHECK(netslice_write(writer, NULL, 0, -1) == 0 && netslice_recv(reader, bytes, 60, NULL, -1) == 60);
    while (poll(&readable, 1, 100) > 0)
        CHECK(netslice_recv(reader, bytes, 60, NULL, 0) == 0);
    CHECK(close_whole(reader).received == (uint64_t)sent);
    CHECK(!netslice_close(writer, NULL));
}

static void routed(const char *const *names)
{
    netslice_slice *slice = open_ports(names, 2, NETSLICE_ROUTING | NETSLICE_SEND_ONLY);
    CHECK(netslice_send(slice, datagram, 60, NETSLICE_ROUTED, NETSLICE_CHECKSUM, -1) == 60);
    CHECK(close_whole(slice).sent == 1);
}

static netslice_graph *graph;
static netslice_context *stale;

static int feed_some(void *count, netslice_feed *feed)
{
    for (int i = 0; i < *(int *)count; i++)
        CHECK(netslice_feed_send(feed, datagram, 60) == 0);
    while (netslice_feed_send(feed, NULL, 0) == 0)
        usleep(1000);
    return 0;
}

static void *create(void *count, netslice_context *context, unsigned replica)
{
    CHECK(replica == 0 && netslice_graph_close(graph, NULL) == NETSLICE_EMISUSE);
    stale = context;
    return memcpy(malloc(sizeof(int)), count, sizeof(int));
}

static void to_both(void *left, netslice_context *context, struct netslice_frame *frames, size_t count)
{
    CHECK(!netslice_bucket(context, frames) && !netslice_stage_resize(context, frames, 0, 4));
    for (size_t i = 0; i < count; i++)
        frames[i].to = NETSLICE_TO(0) | NETSLICE_TO(1);
    if ((*(int *)left -= count) == 0)
        CHECK(!netslice_wake_at(context, netslice_now_ns(context) + 1000000));
}

static void last_word(void *left, netslice_context *context)
{
    CHECK(*(int *)left == 0 && !netslice_emit(context, datagram, 60, NETSLICE_TO(1)));
    CHECK(!netslice_graph_stop(graph));
}

static void stages(void)
{
    int count = 10000;
    struct netslice_account all;
    struct netslice_stage stage = {.flags = NETSLICE_SINGLE, .user = &count, .create = create,
                                   .process = to_both, .timer = last_word, .destroy = free};
    CHECK(!netslice_graph_new(&graph) && netslice_graph_wait(graph, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_graph_stage(graph, "both", &stage) == NETSLICE_EMISUSE);
    /* This is the size in a program that was built before the last callback came. */
    stage.size = offsetof(struct netslice_stage, offloaded);
    CHECK(!netslice_graph_stage(graph, "both", &stage));
    CHECK(!netslice_graph_source(graph, "in", feed_some, &count));
    CHECK(!netslice_graph_port(graph, "a", "null:") && !netslice_graph_port(graph, "b", "null:"));
    CHECK(!netslice_graph_link(graph, "in -> both -> a") && !netslice_graph_link(graph, "both -> b"));
    CHECK(!netslice_graph_start(graph, NULL) && netslice_graph_start(graph, NULL) == NETSLICE_EMISUSE);
    CHECK(netslice_wake_at(stale, 0) == NETSLICE_EMISUSE);
    CHECK(netslice_graph_wait(graph, -1) == 1 && !netslice_graph_close(graph, &all));
    CHECK(all.received == 10000 && all.sent == 20001);

    for (int signal = SIGHUP; signal <= SIGSYS; signal++) {
        struct sigaction action = {0};
        const int is_sanitizers = signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE;
        sigaction(signal, NULL, &action);
        CHECK(is_sanitizers || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
    }
}

/* The kernel gives each datagram the source port 7, until a report ends the run. */
static void translate(void *state, netslice_context *context, struct netslice_frame *frames, size_t count)
{
    struct netslice_action action = {.verdict = NETSLICE_FLOW_FORWARD, .note = 5, .output = 1,
                                     .changes = NETSLICE_NEW_SOURCE, .source_port = 7,
                                     .source = {198, 18, 0, 1}};
    (void)state;
    CHECK(netslice_offload(context, frames, NULL) == NETSLICE_EMISUSE);
    for (size_t i = 0; i < count; i++) {
        CHECK(frames[i].port == 1 || netslice_offload(context, &frames[i], &action) >= 0);
        frames[i].to = NETSLICE_TO(frames[i].port ^ 1);
    }
}

static void reported(void *state, netslice_context *context, const struct netslice_report *report)
{
    (void)state;
    CHECK(report->note == 5 && report->flow.destination_port == 9 && report->flow.destination[3] == 2);
    CHECK(report->bytes == 43 * report->packets);
    CHECK(netslice_take_back(context, &report->flow) == !report->has_ended);
    if (report->has_ended)
        CHECK(!netslice_graph_stop(graph));
}

static void offloading(void)
{
    struct netslice_stage stage = {.size = sizeof stage, .flags = NETSLICE_OFFLOAD,
                                   .process = translate, .offloaded = reported};
    CHECK(!netslice_graph_new(&graph) && !netslice_graph_stage(graph, "translate", &stage));
    CHECK(!netslice_graph_port(graph, "a", "left") && !netslice_graph_port(graph, "b", "right"));
    CHECK(!netslice_graph_link(graph, "a <-> translate <-> b"));
    CHECK(!netslice_graph_start(graph, "--duration 60s"));
    CHECK(netslice_graph_wait(graph, 30000) == 1 && !netslice_graph_close(graph, NULL));
}

static void name_things(void *user, netslice_context *context, struct netslice_frame *frames,
                        size_t count)
{
    (void)user;
    CHECK(netslice_stage_count(context, "Bad name", 1) == NETSLICE_EMISUSE);
    CHECK(netslice_drop(context, frames + count, "fine") == NETSLICE_EMISUSE);
    CHECK(netslice_answer(context, "unasked") == NETSLICE_EMISUSE);
    CHECK(!netslice_setting(context, "absent"));
    for (size_t index = 0; index < count; index++) {
        CHECK(netslice_drop(context, frames + index, "changed_my_mind") == 0);
        frames[index].to = NETSLICE_TO(0);
    }
}

static void builtin(void)
{
    struct netslice_claim claim = {.protocol = 50, .first_port = 1, .last_port = 1};
    struct netslice_stage stage = {
        .size = sizeof stage, .process = name_things, .claims = &claim, .claim_count = 1};
    netslice_graph *graph;
    CHECK(netslice_graph_new(&graph) == 0);
    CHECK(netslice_graph_load(graph, "/nonexistent.toml") == NETSLICE_EFAIL);
    CHECK(netslice_graph_stage(graph, "mine", &stage) == NETSLICE_EMISUSE);
    stage.claim_count = 0;
    CHECK(netslice_graph_stage(graph, "mine", &stage) == 0);
    CHECK(netslice_graph_load(graph, "late.toml") == NETSLICE_EMISUSE);
    CHECK(netslice_graph_builtin(graph, "source", "type = 'gen'\ncuont = 9") == NETSLICE_EFAIL);
    CHECK(strstr(netslice_error(), "cuont"));
    CHECK(netslice_graph_builtin(graph, "source", "type = 'gen'\ncount = 1000") == 0);
    CHECK(netslice_graph_port(graph, "out", "null:") == 0);
    CHECK(netslice_graph_link(graph, "source -> mine -> out") == 0);
    CHECK(netslice_graph_start(graph, "--slices 1") == 0 && netslice_graph_wait(graph, 30000) == 1);
    struct netslice_account account;
    CHECK(netslice_graph_close(graph, &account) == 0);
    CHECK(account.sent == 1000 && account.dropped == 0);
}

int main(int argc, char **argv)
{
    CHECK(argc >= 2);
    if (!strcmp(argv[1], "misuse"))
        misuse();
    else if (!strcmp(argv[1], "helpers"))
        helpers();
    else if (!strcmp(argv[1], "waiting"))
        waiting(argv[2]);
    else if (!strcmp(argv[1], "routed"))
        routed((const char **)argv + 2);
    else if (!strcmp(argv[1], "offloading"))
        offloading();
    else if (!strcmp(argv[1], "builtin"))
        builtin();
    else
        stages();
    return 0;
}
