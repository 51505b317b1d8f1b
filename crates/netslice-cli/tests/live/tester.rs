//! `gen --sink` against the kernel as a router, and `top` on a terminal.

use crate::c_library::ROOT;
use crate::manual::blocks;
use crate::site::Site;
use crate::support::*;
use netslice_lab::{Namespace, Process};
use serde_json::{Value, json};
use std::io;

/// A tester whose `eth0` and `eth1` have no addresses, and the manual's router between them.
struct Bench {
    site: Site,
    tester: Namespace,
    router: Namespace,
}

const THROUGH_ROUTER: &str = "eth0,addr=198.18.0.1 --via 198.18.0.254 --sink eth1,addr=198.19.0.1";

impl Bench {
    fn new() -> io::Result<Self> {
        let bench =
            Bench { site: Site::new(), tester: Namespace::new()?, router: Namespace::new()? };
        for (device, subnet) in [("eth0", 18), ("eth1", 19)] {
            bench.tester.veth(device, &bench.router, device, 1)?;
            bench.router.add_address(device, [198, subnet, 0, 254].into(), 24)?;
        }
        bench.router.sysctl("ipv4/ip_forward", "1")?;
        Ok(bench)
    }

    fn drop_in_router(&self, rule: &str) -> io::Result<()> {
        self.router.output("nft add table ip t")?;
        self.router.output("nft add chain ip t c { type filter hook forward priority 0 ; }")?;
        self.router.output(&format!("nft add rule ip t c {rule} drop")).map(drop)
    }

    /// The exit code, the report and the text of `netslice gen ARGUMENTS`.
    fn test(&self, arguments: &str) -> io::Result<(Option<i32>, Value, String)> {
        let mut command = self.tester.command(NETSLICE);
        command.current_dir(self.site.path(""));
        let ended =
            self.site.spawn(command, &format!("gen {arguments} --drain 300ms --json"))?.wait()?;
        let report =
            serde_json::from_str(&ended.stdout).map_err(|_| io::Error::other(&*ended.stderr))?;
        Ok((ended.status.code(), report, ended.stderr))
    }
}

#[test]
fn the_manual_s_commands_get_through_a_router() -> Test {
    needs_root!();
    let page = std::fs::read_to_string(format!("{ROOT}/docs/traffic.md"))?.replace("\\\n", " ");
    let commands = blocks(&page, "sh").flat_map(str::lines).filter(|it| it.contains("addr="));
    let mut count = 0;
    for command in commands {
        let bench = Bench::new()?;
        let arguments = command
            .trim_start_matches("netslice gen")
            .replace("200us", "1s")
            .replace(" --search", "");
        let (_, report, text) = bench.test(&format!("{arguments} --line-rate 5Mbit --count 50"))?;
        assert_eq!((&report["delivered"], &report["lost"]), (&json!(50), &json!(0)), "{text}");
        count += 1;
    }
    assert_eq!(count, 2);
    Ok(())
}

#[test]
fn total_loss_comes_with_its_likely_cause() -> Test {
    needs_root!("nft");
    let bench = Bench::new()?;
    let cause = |arguments: &str| bench.test(&format!("{arguments} --count 10")).map(|it| it.2);
    let text = cause("eth0 --sink eth1")?;
    assert_has(
        &text,
        "nothing arrived: a router ignores frames that are not to its MAC: name it with --via",
    );
    let text = cause("eth0 --via 198.18.0.254 --sink eth1")?;
    assert_has(
        &text,
        "nothing arrived: nobody answers a router that asks for 198.19.0.1: write that port as eth1,addr=198.19.0.1",
    );
    bench.router.output("ip neighbour flush all")?;
    assert_has(&cause(&format!("{THROUGH_ROUTER} --both-ways"))?, "name it with --sink-via");
    assert!(!cause(THROUGH_ROUTER)?.contains("nothing arrived"));
    bench.drop_in_router("udp dport 9")?;
    assert_has(&cause(THROUGH_ROUTER)?, "check that the device forwards 198.19.0.1");
    bench.router.set_up("eth0", false)?;
    assert_has(&cause("packet:eth0 --sink eth1")?, "nothing arrived: packet:eth0 has no carrier");
    Ok(())
}

#[test]
fn each_direction_and_size_has_its_own_verdict() -> Test {
    needs_root!("nft");
    let bench = Bench::new()?;
    // Packets 3 and 4 of the second flow, on their way back, if they are long.
    bench.drop_in_router("udp dport 1025 meta length > 1000 @th,112,32 3-4")?;
    let flags = "--both-ways --sink-via 198.19.0.254 --flows 2 --count 100 --sizes 64,1518,512";
    let (code, report, text) =
        bench.test(&format!("{THROUGH_ROUTER} {flags} --max-loss 0 --plot $it.svg"))?;
    let of_size = |it: &Value| {
        json!([it["size"], it["delivered"], it["reverse"]["delivered"], it["failed"]["exit_code"]])
    };
    let sizes: Value = report["sizes"].as_array().unwrap().iter().map(of_size).collect();
    assert_eq!(
        sizes,
        json!([["64", 100, 100, null], ["1518", 100, 98, 3], ["512", 100, 100, null]]),
        "{text}"
    );
    assert_eq!((code, &report["size"]), (Some(3), &json!("1518")));
    assert_eq!(report["reverse"]["per_flow"][0]["destination"], "198.18.0.1:1025");
    let row = text.lines().find(|line| line.starts_with(" 1518 ")).unwrap();
    assert!(
        row.contains(" 1.0000% ") && row.ends_with("FAILED") && row.chars().count() <= 80,
        "{text}"
    );
    let plot = std::fs::read_to_string(bench.site.path("it.svg"))?;
    ["lost 1.0000%; FAILED", "Rate for each frame size", "Reverse latency"]
        .iter()
        .for_each(|it| assert_has(&plot, it));

    // With a duration in place of a count, both ends stop together and nothing is cut off.
    let flags = "--both-ways --sink-via 198.19.0.254 --rate 2kpps --duration 300ms";
    let (_, report, text) = bench.test(&format!("{THROUGH_ROUTER} {flags}"))?;
    assert!(report["reverse"]["delivered"].as_u64() > Some(0), "{text}");
    assert_eq!(json!([report["lost"], report["reverse"]["lost"]]), json!([0, 0]), "{text}");
    Ok(())
}

#[test]
fn a_search_starts_from_a_share_of_the_line_and_draws_its_curve() -> Test {
    needs_root!("nft");
    let bench = Bench::new()?;
    bench.drop_in_router("@th,112,32 100")?;
    // A veth says that it has 10 Gbit/s, which is 14,880,952 frames of 64 bytes.
    let flags = "--search --rate 0.01% --duration 100ms --plot $it.svg";
    let (_, report, _) = bench.test(&format!("{THROUGH_ROUTER} {flags}"))?;
    assert_eq!(report["search"]["trials"][0]["rate"].as_f64().map(f64::round), Some(1488.0));
    assert_has(
        &std::fs::read_to_string(bench.site.path("it.svg"))?,
        "Loss at each rate of the search",
    );
    assert_has(&refusal(run_plain("gen null: --rate 50%")?), "--line-rate");
    Ok(())
}

#[test]
fn templates_keep_their_flows_and_markings_and_are_judged() -> Test {
    needs_root!("tshark", "/usr/bin/python3");
    let bench = Bench::new()?;
    let script = "import sys; from scapy.all import *
link = Ether(src='02:00:00:00:00:05', dst='02:00:00:00:00:06')
ip = IP(src='198.18.0.7', dst='198.19.0.1', tos=184, ttl=9)
wrpcap(sys.argv[1], [link/ip/UDP(sport=5, dport=6)/(b'x' * 101), link/ip/ICMP(),
    link/ip/TCP(sport=7, dport=8, flags='PA', options=[('MSS', 9)])/(b'y' * 5000)])";
    let file = bench.site.path("in.pcap");
    Process::spawn(bench.tester.command("/usr/bin/python3").args(["-c", script, &file]))?
        .wait()?
        .success()?;

    let (_, report, text) =
        bench.test(&format!("{THROUGH_ROUTER} --template {file} --count 40"))?;
    assert_eq!(json!([report["flows"], report["delivered"]]), json!([2, 40]), "{text}");
    assert_has(&text, "1 of 3 packets");
    bench.tester.add_address("eth1", [198, 19, 0, 1].into(), 24)?;
    let refused =
        bench.test(&format!("eth0 --sink eth1 --template {file} --count 40")).unwrap_err();
    assert_has(&refused.to_string(), "this host's own address 198.19.0.1");

    bench.site.run("gen pcap:$out.pcap,write --template $in.pcap --count 2")?.success()?;
    let fields = "ip.len ip.dsfield.dscp ip.ttl udp.dstport udp.checksum.status tcp.flags tcp.checksum.status";
    let checks = "-o udp.check_checksum:true -o tcp.check_checksum:true";
    let command = format!(
        "tshark -r {} {checks} -T fields -e {}",
        bench.site.path("out.pcap"),
        fields.replace(' ', " -e ")
    );
    let read = bench.tester.output(&command)?;
    assert_eq!(
        read.split_whitespace().collect::<Vec<_>>().join(" "),
        "129 46 9 6 1 1500 46 9 0x0018 1"
    );
    Ok(())
}

#[test]
fn top_fits_80_columns_and_q_quits_and_restores_the_terminal() -> Test {
    needs_root!("/usr/bin/python3");
    let site = Site::new();
    let _tool = site.start(
        "wan null: pipe:$a-pipe-with-a-very-long-name-of-many-words --loss 1% --rate 1kpps",
    )?;
    let script = "import os, pty, sys, termios
child, terminal = pty.fork()
if child == 0:
    before = termios.tcgetattr(0)
    code = os.system(sys.argv[1] + ' top --interval 100ms')
    os._exit(0 if code == 0 and termios.tcgetattr(0) == before else 1)
screen = b''
while b'\\x1b[J' not in screen:
    screen += os.read(terminal, 9999)
os.write(terminal, b'q')
assert os.waitpid(child, 0)[1] == 0
print(screen.decode().split('\\x1b[J')[0].replace('\\x1b[H', '').replace('\\x1b[K', ''))";
    let mut python = std::process::Command::new("/usr/bin/python3");
    python.args(["-c", script, NETSLICE]).env("NETSLICE_RUN_DIR", site.path(""));
    let screen = Process::spawn(&mut python)?.wait()?.success()?.stdout;
    assert_has(&screen, "PER PACKET");
    assert!(screen.lines().all(|line| line.chars().count() <= 80), "{screen}");
    Ok(())
}
