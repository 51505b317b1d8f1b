/* Sends 64-byte UDP frames, a system call for each: raw_send DEVICE. It ends after 90 seconds. */
#include <linux/if_packet.h>
#include <net/if.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static const unsigned char frame[60] = {
	2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x08, 0x00,
	0x45, 0, 0, 46, 0, 0, 0x40, 0, 64, 17, 0xae, 0x97, 198, 18, 0, 1, 198, 19, 0, 1,
	4, 0, 0, 9, 0, 26, 0, 0,
};

int main(int argc, char **argv)
{
	if (argc != 2)
		return 2;
	struct sockaddr_ll device = { .sll_family = AF_PACKET, .sll_ifindex = if_nametoindex(argv[1]) };
	int raw = socket(AF_PACKET, SOCK_RAW, 0);

	if (raw < 0 || bind(raw, (struct sockaddr *)&device, sizeof(device)) < 0) {
		perror(argv[1]);
		return 1;
	}
	alarm(90);
	fputs("ready\n", stderr);
	for (;;)
		send(raw, frame, sizeof(frame), 0);
}
