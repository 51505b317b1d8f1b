/* Sends numbered frames from one network namespace, and checks every byte of them in another.
 *
 *     frames FROM TO[:DEVICE] DEVICE COUNT MTU [flood]
 *
 * The frames are UDP of 64 flows, in every size up to the MTU, and each fifth flow has a VLAN tag.
 * Only a few are under way at a time, so all must arrive, and each flow in order. With `flood`
 * none is waited for. Frames may then be lost, or overtake those that QEMU holds for a full NIC, but
 * must still not be damaged.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MACS = 12, TAG = 4, IP = 20, UDP = 8, SHORTEST_PACKET = 46, LONGEST_FRAME = 10000 };
enum { FLOWS = 64, WINDOW_BYTES = 96 * 1500, LOSS_TIMEOUT_MS = 20000, FLOOD_TIMEOUT_MS = 500 };

static const uint8_t macs[MACS] = {2, 0, 0, 0, 2, 2, 2, 0, 0, 0, 2, 1};
static unsigned mtu;
static int floods;
/* Tells this run's frames from the stragglers of an earlier one. */
static uint32_t this_run;

static uint8_t *put16(uint8_t *to, unsigned value) {
    to[0] = value >> 8;
    to[1] = value;
    return to + 2;
}

static uint16_t checksum(const uint8_t *header) {
    uint32_t sum = 0;
    for (int at = 0; at < IP; at += 2)
        sum += header[at] << 8 | header[at + 1];
    return ~(sum % 0xffff);
}

/* Writes the frame with this number, and returns its length. Its last bytes are `run` and the number. */
static size_t make(uint8_t *frame, uint32_t run, uint32_t number) {
    /* Neighbours differ widely in size, and the prime step still leads through all sizes. */
    unsigned len = SHORTEST_PACKET + (uint64_t)number * 10007 % (mtu - SHORTEST_PACKET + 1);
    uint8_t *at = mempcpy(frame, macs, MACS);
    uint8_t flow = number % FLOWS;
    if (flow % 5 == 4)
        at = put16(put16(at, ETH_P_8021Q), (flow & 7) << 13 | (200 + flow));
    uint8_t *ip = put16(at, ETH_P_IP);

    const uint8_t header[IP] = {0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 198, 18, 200, flow, 198, 19, 200, 1};
    at = mempcpy(ip, header, IP);
    put16(ip + 2, len);
    put16(ip + 10, checksum(ip));
    at = put16(put16(put16(put16(at, 20000 + flow), 30000 + run % 30000), len - IP), 0);

    uint32_t trailer[2] = {run, number};
    uint32_t random = number;
    for (; at < ip + len - sizeof trailer; at++) {
        random = random * 1664525 + 1013904223;
        *at = random >> 24;
    }
    return (uint8_t *)mempcpy(at, trailer, sizeof trailer) - frame;
}

static void set_option(int fd, int level, int name, int value) {
    if (setsockopt(fd, level, name, &value, sizeof value))
        err(2, "socket option %d", name);
}

static int open_socket(const char *namespace, const char *device, int receives) {
    char path[64];
    snprintf(path, sizeof path, "/run/netns/%s", namespace);
    if (setns(open(path, O_RDONLY), CLONE_NEWNET))
        err(2, "%s", path);
    int fd = socket(AF_PACKET, SOCK_RAW, 0);
    struct sockaddr_ll address = {.sll_family = AF_PACKET, .sll_ifindex = if_nametoindex(device)};
    if (receives) {
        struct packet_mreq promiscuous = {.mr_ifindex = address.sll_ifindex, .mr_type = PACKET_MR_PROMISC};
        if (setsockopt(fd, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &promiscuous, sizeof promiscuous))
            err(2, "%s", device);
        set_option(fd, SOL_PACKET, PACKET_AUXDATA, 1);
        set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20);
        address.sll_protocol = htons(ETH_P_ALL);
        /* virtio-net goes promiscuous a moment later. */
        usleep(100000);
    } else {
        /* This fills before the device's queue does, so that sending waits and loses nothing. */
        set_option(fd, SOL_SOCKET, SO_SNDBUF, 64 << 10);
        /* Linux would hash tagged frames to TX queues by their length. It parses none of this protocol. */
        address.sll_protocol = htons(ETH_P_802_EX1);
    }
    if (bind(fd, (struct sockaddr *)&address, sizeof address))
        err(2, "%s", device);
    return fd;
}

/* Returns the length of the next frame, with its tag put back, or 0 if none comes in time. */
static size_t receive(int fd, uint8_t *frame, int timeout) {
    if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout) == 0)
        return 0;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct tpacket_auxdata))];
    struct iovec buffer = {frame, LONGEST_FRAME - TAG};
    struct msghdr message = {.msg_iov = &buffer, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t len = recvmsg(fd, &message, 0);
    if (len < MACS)
        err(2, "receive");
    struct tpacket_auxdata *about = (struct tpacket_auxdata *)CMSG_DATA(CMSG_FIRSTHDR(&message));
    if (!(about->tp_status & TP_STATUS_VLAN_VALID))
        return len;
    memmove(frame + MACS + TAG, frame + MACS, len - MACS);
    put16(put16(frame + MACS, about->tp_vlan_tpid), about->tp_vlan_tci);
    return len + TAG;
}

/* Returns whether the frame is of this run. Exits if it is damaged, repeated or out of order. */
static int check(const uint8_t *frame, size_t len) {
    static uint32_t next_of_flow[FLOWS];
    static uint8_t expected[LONGEST_FRAME];
    uint32_t trailer[2];
    if (memcmp(frame, macs, MACS))
        return 0;
    memcpy(trailer, frame + len - sizeof trailer, sizeof trailer);
    uint32_t number = trailer[1];
    size_t expected_len = make(expected, trailer[0], number);
    if (len != expected_len || memcmp(frame, expected, len))
        errx(1, "a frame of %zu bytes is damaged; number %u has %zu", len, number, expected_len);
    if (trailer[0] != this_run)
        return 0;
    if (!floods && number < next_of_flow[number % FLOWS])
        errx(1, "frame %u came after frame %u of its flow", number, next_of_flow[number % FLOWS] - 1);
    next_of_flow[number % FLOWS] = number + 1;
    return 1;
}

int main(int argc, char **argv) {
    if (argc < 6)
        errx(2, "usage: frames FROM TO[:DEVICE] DEVICE COUNT MTU [flood]");
    char *far_device = argv[2];
    const char *far_namespace = strsep(&far_device, ":");
    int in = open_socket(far_namespace, far_device ? far_device : argv[3], 1);
    int out = open_socket(argv[1], argv[3], 0);
    uint32_t count = atoi(argv[4]);
    floods = argc > 6;
    mtu = atoi(argv[5]);
    this_run = getpid();

    /* A sender that moved to another CPU would change its TX queue, and overtake itself. */
    cpu_set_t one_cpu = {0};
    CPU_SET(sched_getcpu(), &one_cpu);
    if (sched_setaffinity(0, sizeof one_cpu, &one_cpu))
        err(2, "stay on one CPU");

    static uint8_t frame[LONGEST_FRAME];
    uint32_t sent = 0;
    uint32_t arrived = 0;
    while (arrived < count) {
        if (sent < count && (floods || sent - arrived < WINDOW_BYTES / mtu)) {
            if (send(out, frame, make(frame, this_run, sent), 0) > 0)
                sent++;
            else if (errno != ENOBUFS)
                err(2, "send frame %u", sent);
            continue;
        }
        size_t len = receive(in, frame, floods ? FLOOD_TIMEOUT_MS : LOSS_TIMEOUT_MS);
        if (len == 0)
            break;
        arrived += check(frame, len);
    }
    printf("%u sent, %u arrived\n", sent, arrived);
    return !floods && arrived < count;
}
