/* A stage that a graph's TOML file can name, beside the built-in ones. It takes only DNS queries, also
 * those for the host, and drops the ones that are longer than its `max_length`.
 *
 *     cc graph_file.c $(pkg-config --cflags --libs netslice) -o graph_file
 *     ./graph_file graph_file.toml ["--json --duration 60s"]
 *     netslice ctl length 100
 */
#include <netslice.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static volatile sig_atomic_t stopping;

static void stop(int signal)
{
    stopping = signal;
}

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "error: %s\n", netslice_error());
        exit(1);
    }
    return result;
}

/* Returns 0 unless `text` is a length. */
static unsigned long read_length(const char *text)
{
    char *end;
    unsigned long length = strtoul(text, &end, 10);
    return *end || length > 65535 ? 0 : length;
}

static void *create(void *user, netslice_context *context, unsigned replica)
{
    (void)user, (void)replica;
    const char *setting = netslice_setting(context, "max_length");
    unsigned long length = setting ? read_length(setting) : 512;
    unsigned long *longest = length ? malloc(sizeof *longest) : NULL;
    if (longest)
        *longest = length;
    return longest;
}

static void process(void *longest, netslice_context *context, struct netslice_frame *frames,
                    size_t count)
{
    netslice_stage_count(context, "queries", count);
    for (struct netslice_frame *frame = frames; frame < frames + count; frame++) {
        if (frame->length > *(unsigned long *)longest)
            netslice_drop(context, frame, "long_query");
        else
            frame->to = NETSLICE_TO(0);
    }
}

static int command(void *longest, netslice_context *context, size_t count, const char *const *words)
{
    unsigned long length = count == 2 ? read_length(words[1]) : 0;
    if (length)
        *(unsigned long *)longest = length;
    netslice_answer(context, length ? "done" : "give a length from 1 to 65535");
    return !length;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fprintf(stderr, "usage: %s GRAPH.toml [OPTIONS]\n", argv[0]);
        return 2;
    }
    const struct netslice_claim dns = {.protocol = 17, .first_port = 53, .last_port = 53};
    const struct netslice_command length = {.usage = "length BYTES", .help = "Set the limit"};
    const struct netslice_stage stage = {
        .size = sizeof stage,
        .flags = NETSLICE_ONLY_CLAIMS | NETSLICE_SINGLE,
        .create = create,
        .process = process,
        .destroy = free,
        .claims = &dns,
        .claim_count = 1,
        .commands = &length,
        .command_count = 1,
        .command = command,
    };
    const char *const keys[] = {"max_length"};

    netslice_graph *graph;
    check(netslice_graph_new(&graph));
    check(netslice_graph_type(graph, "dns_guard", &stage, keys, 1));
    check(netslice_graph_load(graph, argv[1]));
    check(netslice_graph_start(graph, argv[2]));
    signal(SIGINT, stop);
    fputs("ready\n", stderr);
    while (!stopping && !check(netslice_graph_wait(graph, 100)))
        ;
    return check(netslice_graph_close(graph, NULL));
}
