/* Makes the kernel take ESP in UDP on port 4500 for five minutes, as an IKE daemon would. */
#include <err.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <unistd.h>

int main(void) {
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    int kind = UDP_ENCAP_ESPINUDP;
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(4500)};
    if (bind(udp, (struct sockaddr *)&any, sizeof any))
        err(2, "bind");
    if (setsockopt(udp, IPPROTO_UDP, UDP_ENCAP, &kind, sizeof kind))
        err(2, "UDP_ENCAP");
    sleep(300);
}
