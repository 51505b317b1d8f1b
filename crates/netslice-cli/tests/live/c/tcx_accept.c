/* Attaches a TCX ingress program that ends the chain, as Cilium's does, to the device with the index
 * in its argument. It stays for two minutes. */
#include <err.h>
#include <linux/bpf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { TCX_INGRESS_HOOK = 46, ACCEPT = 0 };

int main(int argc, char **argv) {
    if (argc != 2)
        errx(2, "usage: tcx_accept IFINDEX");
    struct bpf_insn program[] = {
        {.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = ACCEPT},
        {.code = BPF_JMP | BPF_EXIT},
    };
    static union bpf_attr load, link;
    load.prog_type = BPF_PROG_TYPE_SCHED_CLS;
    load.insns = (uintptr_t)program;
    load.insn_cnt = 2;
    load.license = (uintptr_t) "MIT";
    link.link_create.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    link.link_create.target_ifindex = atoi(argv[1]);
    link.link_create.attach_type = TCX_INGRESS_HOOK;
    if (syscall(SYS_bpf, BPF_LINK_CREATE, &link, sizeof link) < 0)
        err(1, "attach");
    fputs("ready\n", stderr);
    sleep(120);
}
