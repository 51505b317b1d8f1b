/* A forwarder as one writes it on libpcap: pcap_forward FROM TO. It ends at SIGINT, or after 90 s. */
#include <pcap/pcap.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pcap_t *from;

static void stop(int signal)
{
	(void)signal;
	pcap_breakloop(from);
}

static pcap_t *open_device(const char *name)
{
	char error[PCAP_ERRBUF_SIZE];
	pcap_t *device = pcap_create(name, error);

	if (!device) {
		fprintf(stderr, "%s\n", error);
		exit(1);
	}
	/* Blocks of packets and a large ring: libpcap's fastest setting for throughput. */
	pcap_set_snaplen(device, 2048);
	pcap_set_promisc(device, 1);
	pcap_set_timeout(device, 1);
	pcap_set_buffer_size(device, 16 << 20);
	if (pcap_activate(device) < 0 || pcap_setdirection(device, PCAP_D_IN) < 0) {
		fprintf(stderr, "%s: %s\n", name, pcap_geterr(device));
		exit(1);
	}
	return device;
}

static void forward(u_char *to, const struct pcap_pkthdr *header, const u_char *bytes)
{
	pcap_inject((pcap_t *)to, bytes, header->caplen);
}

int main(int argc, char **argv)
{
	if (argc == 2 && strcmp(argv[1], "--version") == 0)
		return puts(pcap_lib_version()) < 0;
	if (argc != 3)
		return 2;
	from = open_device(argv[1]);
	pcap_t *to = open_device(argv[2]);

	signal(SIGINT, stop);
	alarm(90);
	fputs("ready\n", stderr);
	return pcap_loop(from, -1, forward, (u_char *)to) == PCAP_ERROR;
}
