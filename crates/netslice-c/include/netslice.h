/* libnetslice: packet processing in user space on stock Linux, on every queue and core.
 *
 * Build with `pkg-config --cflags --libs netslice`. There are three levels:
 *
 *   1. netslice_read and netslice_write copy packets, as a socket does.
 *   2. netslice_borrow lends a batch to edit in place.
 *   3. A graph calls your stages, on as many cores as the operator likes.
 *
 * A function that returns int fails with a negative NETSLICE_E*, and netslice_error() then says why.
 * A packet is an Ethernet frame without its FCS, as it would be on a wire. A timeout is in
 * milliseconds: 0 never blocks, and -1 has no limit. One thread at a time may use a handle, and a
 * child of fork() may not. The library installs no signal handler, and its threads take no signal.
 */
#ifndef NETSLICE_H
#define NETSLICE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    NETSLICE_EFAIL = -1,   /* A port, the kernel or a setting has refused. */
    NETSLICE_EMISUSE = -2, /* The call is wrong, and has done nothing. */
    NETSLICE_EINTR = -3,   /* A signal or netslice_interrupt has ended the wait. */
    NETSLICE_EEND = -4     /* The files have been read to their end, or the run has ended. */
};

/* The thing, the cause and the fix of this thread's last failure. It lasts until the next. */
const char *netslice_error(void);

/* received + created = sent + consumed + held + dropped. The kernel lost `missed` before that. */
struct netslice_account {
    uint64_t received, created, sent, consumed, held, dropped, missed, copied;
};

/* ---- Ports and slices: levels 1 and 2 ---- */

typedef struct netslice_ports netslice_ports;
typedef struct netslice_slice netslice_slice; /* Queue i of every port, for one thread. */

enum {
    NETSLICE_WATCH = 1,     /* Receive copies, and take nothing from the host. */
    NETSLICE_SEND_ONLY = 2, /* Receive nothing. */
    NETSLICE_ROUTING = 4    /* Follow the kernel's routes, for output that is routed. */
};

/* Opens up to 60 ports, such as "eth0", "xdp:eth0" or "pipe:a", and returns the number of slices.
 * `options` is NULL, or flags of the tools, such as "--slices 2 --batch 256 --cpus 2-5". */
int netslice_ports_open(netslice_ports **ports, const char *const *names, size_t count,
                        const char *options, unsigned flags);
/* The path that each port got, and why, in lines. It lasts as long as `ports`. */
const char *netslice_ports_describe(netslice_ports *ports);
/* Slices that are open stay so. */
int netslice_ports_close(netslice_ports *ports);

/* Takes a slice, which can be done once. Traffic of one that nobody takes is missed. */
int netslice_open(netslice_slice **slice, netslice_ports *ports, unsigned index);
/* Sends what is waiting, and frees it even if a port has failed. `account` may be NULL. */
int netslice_close(netslice_slice *slice, struct netslice_account *account);
int netslice_count(netslice_slice *slice, struct netslice_account *account);

/* A descriptor for poll or epoll. While it is readable, read or borrow with a timeout of 0. */
int netslice_fd(netslice_slice *slice);
/* Makes the present or the next read, borrow or waiting write fail with NETSLICE_EINTR. Any thread
 * may call it at any time, and so may a signal handler. */
int netslice_interrupt(netslice_slice *slice);

enum { NETSLICE_K_PEER = 0, NETSLICE_U_PEER = 1 };

/* Fills a cpu_set_t of `size` bytes with the CPUs for the kernel's half of the slice, or for yours. */
int netslice_cpus(netslice_slice *slice, int peer, size_t size, void *cpu_set);

/* ---- Level 1: like a socket ---- */

enum {
    NETSLICE_ROUTED = -1,  /* As a port: the route chooses it, and the Ethernet addresses. */
    NETSLICE_CHECKSUM = 1, /* To write: fill in the IPv4, TCP, UDP and ICMP checksums. */
    NETSLICE_TRUNCATED = 2 /* After a read: it was longer than `capacity`. Writing it is refused. */
};

struct netslice_packet {
    void *data;
    uint32_t capacity; /* For reading. */
    uint32_t length;
    int32_t port; /* An index into `names`. */
    uint32_t flags;
    uint64_t time_ns; /* After a read: when it arrived, since the Unix epoch. */
};

/* Waits for one packet, and returns how many it has read, up to `count`; 0 after the timeout. */
int netslice_read(netslice_slice *slice, struct netslice_packet *packets, size_t count, int timeout);
/* Waits while a port is full, and returns how many it has taken; fewer after the timeout. One that is
 * too long for its port, or has no route, is dropped and counted. One that waits for room or for a
 * neighbour when this returns leaves during a later call. */
int netslice_write(netslice_slice *slice, const struct netslice_packet *packets, size_t count,
                   int timeout);

/* The same for one packet. These return its whole length, or 0. `port` may be NULL. */
int netslice_recv(netslice_slice *slice, void *data, size_t capacity, int *port, int timeout);
int netslice_send(netslice_slice *slice, const void *data, size_t length, int port, unsigned flags,
                  int timeout);

/* ---- Level 2: without a copy ---- */

#define NETSLICE_TO(port) (UINT64_C(1) << (port)) /* Join several with |, and each gets a copy. */
#define NETSLICE_TO_ROUTE NETSLICE_TO(63)
#define NETSLICE_CONSUME NETSLICE_TO(62) /* It has served its purpose, and is no drop. */
#define NETSLICE_DROP UINT64_C(0)

struct netslice_frame {
    uint8_t *const data; /* The bytes may be changed. */
    const uint32_t length;
    const uint32_t port; /* In a stage, the input. */
    const uint64_t time_ns;
    uint64_t to; /* Yours to set. It starts as NETSLICE_DROP. */
};

/* Waits for a batch, points `frames` at it, and returns its size; 0 after the timeout. */
int netslice_borrow(netslice_slice *slice, struct netslice_frame **frames, int timeout);
/* Adds bytes at the front and the back of a borrowed frame, or if negative takes them away. */
int netslice_resize(netslice_slice *slice, struct netslice_frame *frame, int front, int back);
/* Sends each frame where its `to` says, and ends the loan. It never blocks: when an output is full,
 * files wait to be borrowed from, and so do pipes unless a device is among the ports. What cannot wait
 * is dropped and counted. */
int netslice_release(netslice_slice *slice);

/* ---- Level 3: stages ---- */

typedef struct netslice_graph netslice_graph;
typedef struct netslice_context netslice_context; /* Good only during the call that gives it. */
typedef struct netslice_feed netslice_feed;       /* The same. */

enum {
    NETSLICE_BY_FLOW = 8, /* All frames of a flow go to one replica. */
    NETSLICE_SINGLE = 16, /* There is only one replica. */
    NETSLICE_OFFLOAD = 32, /* It calls netslice_offload. */
    NETSLICE_ONLY_CLAIMS = 64 /* It takes nothing but its claims from a device. */
};

/* Traffic that a stage takes from the devices at its inputs, even if it is addressed to the host. */
struct netslice_claim {
    uint8_t protocol;               /* Such as 17 for UDP. */
    uint16_t first_port, last_port; /* Of the destination, for TCP and UDP. Two zeros are all. */
    const char *to;                 /* A prefix such as "198.18.0.53/32", or NULL for any address. */
};

/* A command for `netslice ctl`. */
struct netslice_command {
    const char *usage; /* Such as "block HOST". Its leading lower-case words select it. */
    const char *help;
    int once; /* Whether just one replica gets it, and not each. */
};

/* One direction of a TCP or UDP connection, as it arrives. Addresses are in network order, of which
 * IPv4 has the first four bytes. Ports are in host order. */
struct netslice_flow {
    uint32_t port; /* Its index among the graph's ports. */
    uint8_t version, protocol;
    uint16_t source_port, destination_port;
    uint8_t source[16], destination[16];
};

/* What the kernel has done with an offloaded flow since its last report. */
struct netslice_report {
    struct netslice_flow flow;
    uint64_t note, packets, bytes;
    int has_ended; /* It was idle for 5 s or was taken back, and this is its last report. */
};

/* Only `size` and `process` are needed. Replicas run at the same time. Each is on one thread at a
 * time, which changes when it is remapped. */
struct netslice_stage {
    size_t size;    /* sizeof(struct netslice_stage) */
    unsigned flags; /* NETSLICE_ROUTING, and those above; BY_FLOW and SINGLE exclude each other. */
    void *user;
    /* Returns a replica's state, or NULL to end the run. Without it, the state is `user`. */
    void *(*create)(void *user, netslice_context *context, unsigned replica);
    /* Sets each frame's `to`, in which a port is an output of the stage. */
    void (*process)(void *state, netslice_context *context, struct netslice_frame *frames,
                    size_t count);
    void (*timer)(void *state, netslice_context *context);
    void (*destroy)(void *state); /* Only with `create`. */
    /* With NETSLICE_BY_FLOW, the flow's key, whose low 10 bits count; by default a hash of its two
     * hosts. Any thread calls it. */
    uint32_t (*classify)(void *user, const uint8_t *data, size_t length);
    /* Called at the end for each netslice_bucket that is not NULL. */
    void (*destroy_bucket)(void *user, void *bucket);
    /* Called for each second in which an offloaded flow has had packets, and at its end. */
    void (*offloaded)(void *state, netslice_context *context, const struct netslice_report *report);
    const struct netslice_claim *claims;
    size_t claim_count;
    const struct netslice_command *commands;
    size_t command_count;
    /* Gets all words of one of `commands`, between two batches. Returns 0, or else the command fails,
     * with what was given to netslice_answer as the cause. */
    int (*command)(void *state, netslice_context *context, size_t count, const char *const *words);
};

int netslice_graph_new(netslice_graph **graph);
/* Makes a stage of yours a type for netslice_graph_load and netslice_graph_builtin. `keys` names the
 * `count` keys that its section may have, for netslice_setting. All is copied. */
int netslice_graph_type(netslice_graph *graph, const char *type, const struct netslice_stage *stage,
                        const char *const *keys, size_t count);
/* Reads a graph's TOML file, as `netslice run` does. Ports, stages and links can be added only after
 * that. */
int netslice_graph_load(netslice_graph *graph, const char *path);
/* Adds a stage from the keys of its section in such a file, such as "type = 'rate_limit'\nrate = '1Mpps'". */
int netslice_graph_builtin(netslice_graph *graph, const char *name, const char *keys);
int netslice_graph_port(netslice_graph *graph, const char *name, const char *port);
/* `stage` is copied, with its claims and commands. */
int netslice_graph_stage(netslice_graph *graph, const char *name, const struct netslice_stage *stage);
/* `run` gets a thread, and may block. The run ends when all files and sources have, and fails unless
 * `run` returns 0. */
int netslice_graph_source(netslice_graph *graph, const char *name,
                          int (*run)(void *user, netslice_feed *feed), void *user);
/* Such as "left <-> count <-> right" or "a.1 -> b". */
int netslice_graph_link(netslice_graph *graph, const char *chain);
/* Returns once it is ready, and `netslice ctl` and `top` see it. `options` is NULL, or flags of the
 * tools, such as "--name mine --mapping count:replicas=2 --duration 5s". With "--json",
 * netslice_graph_close prints the summary as a line on standard output. It can be tried once. */
int netslice_graph_start(netslice_graph *graph, const char *options);
/* Returns 1 once the run has ended, and 0 after the timeout. */
int netslice_graph_wait(netslice_graph *graph, int timeout);
/* Asks the run to end. Any thread may call it, but no signal handler. */
int netslice_graph_stop(netslice_graph *graph);
/* Ends the run, waits for its sources, and frees all. Returns the failure that cut the run short, if
 * one did. `account` may be NULL. */
int netslice_graph_close(netslice_graph *graph, struct netslice_account *account);

/* Sends a copy of a frame, and waits if the graph is behind. NETSLICE_EEND is the sign to return.
 * With a length of 0 it only looks for that. */
int netslice_feed_send(netslice_feed *feed, const void *data, size_t length);

/* The time since the Unix epoch, or 0 for a context that is no good. */
uint64_t netslice_now_ns(netslice_context *context);
/* Asks for one call of `timer`. Of several requests the earliest holds. */
int netslice_wake_at(netslice_context *context, uint64_t time_ns);
/* Sends a copy of a new frame, ahead of the present batch. */
int netslice_emit(netslice_context *context, const void *data, size_t length, uint64_t to);
int netslice_stage_resize(netslice_context *context, struct netslice_frame *frame, int front,
                          int back);
/* Drops a frame under a reason of yours, unless you set its `to` afterwards. Reasons and counters show
 * in the summary, `top` and the metrics. A stage may have 64 names, each of up to 32 characters from
 * a-z, 0-9 and _. */
int netslice_drop(netslice_context *context, struct netslice_frame *frame, const char *reason);
int netslice_stage_count(netslice_context *context, const char *name, uint64_t count);
/* In `command`: adds text to the answer. */
int netslice_answer(netslice_context *context, const char *text);
/* The value of one of its type's keys, or NULL if the stage's section lacks it. It lasts as long as the
 * replica. */
const char *netslice_setting(netslice_context *context, const char *key);
/* With NETSLICE_BY_FLOW: a pointer of yours for the frame's bucket, which is a 1,024th of all flows.
 * It starts as NULL, and follows its flows when the stage is remapped. Ask before you edit the
 * frame. Returns NULL on misuse. */
void **netslice_bucket(netslice_context *context, const struct netslice_frame *frame);

enum { NETSLICE_FLOW_DROP, NETSLICE_FLOW_TO_HOST, NETSLICE_FLOW_FORWARD };
enum {
    NETSLICE_NEW_MACS = 1,
    NETSLICE_LOWER_TTL = 2,
    NETSLICE_NEW_SOURCE = 4,     /* The address and the port. */
    NETSLICE_NEW_DESTINATION = 8 /* The same. */
};

struct netslice_action {
    int verdict;   /* NETSLICE_FLOW_* */
    uint64_t note; /* Yours, for the reports. */
    /* The rest is for forwarding. */
    unsigned output, changes;
    uint8_t destination_mac[6], source_mac[6];
    uint16_t source_port, destination_port;
    uint8_t source[16], destination[16];
};

/* Has the kernel carry out `action` for the later packets of the frame's flow. Ask before you edit the
 * frame. Returns 1 if it will, and 0 if the flow has this action already or stays with the stage.
 * docs/offload.md says which packets still come to the stage. */
int netslice_offload(netslice_context *context, const struct netslice_frame *frame,
                     const struct netslice_action *action);
/* Has a flow's packets come to the stage again. Returns whether it was offloaded. */
int netslice_take_back(netslice_context *context, const struct netslice_flow *flow);

/* ---- Helpers ---- */

/* The Internet checksum of some bytes. Like the next function's numbers, it is in host order. */
uint16_t netslice_checksum(const void *data, size_t length);
/* A checksum after a word that it covers has changed. */
uint16_t netslice_checksum_update(uint16_t checksum, uint16_t old_word, uint16_t new_word);
/* Computes the checksums of a frame afresh. It fails for one that is not well-formed IP. */
int netslice_fix_checksums(void *data, size_t length);

/* Longest-prefix match for IPv4 and IPv6, as in the router. A table takes 64 MiB. Any number of
 * threads may look up while one changes it. */
typedef struct netslice_lpm netslice_lpm;

int netslice_lpm_new(netslice_lpm **table);
/* `prefix` is like "198.18.0.0/15", and `value` from 1 to 8,388,607. */
int netslice_lpm_add(netslice_lpm *table, const char *prefix, uint32_t value);
/* Returns whether it was there. */
int netslice_lpm_remove(netslice_lpm *table, const char *prefix);
/* Returns the value for an address of 4 or 16 bytes, or 0 if no prefix has it. */
int netslice_lpm_lookup(netslice_lpm *table, const void *address, size_t length);
int netslice_lpm_free(netslice_lpm *table);

#ifdef __cplusplus
}
#endif
#endif
