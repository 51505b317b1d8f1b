//! Captures from TUN devices and from `any`, as tshark reads them.

use crate::captures::Folder;
use crate::support::*;
use netslice_lab::{Line, Namespace, Process, wait_until};
use std::io;

/// The protocols, the addresses and the direction of each packet.
fn read(inside: &Namespace, file: &str) -> io::Result<Vec<String>> {
    let fields = "-e frame.protocols -e ip.src -e ip.dst -e sll.pkttype";
    let text = inside.output(&format!("tshark -r {file} -T fields {fields}"))?;
    Ok(text.lines().map(|line| line.trim().replace('\t', " ")).collect())
}

#[test]
fn any_has_what_tcpdump_has_of_every_device() -> Test {
    needs_root!("tshark", "tcpdump", "ping");
    let line = Line::new()?.address_hosts()?;
    line.middle.kernel_bridge("bridge", &["left", "right"])?;
    let folder = Folder::new();
    line.a.set_up("lo", true)?;
    let [ours, theirs] = ["ours.pcap", "theirs.pcap"].map(|name| folder.file(name));
    let capture = start(&line.a, &format!("capture any,filter=icmp -w {ours} --count 4"))?;
    let arguments = ["-Z", "root", "-i", "any", "-c", "4", "-w", &theirs, "icmp"];
    let tcpdump = Process::spawn(line.a.command("tcpdump").args(arguments))?.saying("listening")?;
    line.a.output("ping -c 1 127.0.0.1")?;
    line.a.output("ping -c 1 198.18.0.2")?;
    summary(capture.wait()?)?;
    tcpdump.wait()?.success()?;
    let packets = read(&line.a, &ours)?;
    assert_eq!(packets, read(&line.a, &theirs)?);
    assert_eq!(packets[2], "sll:ethertype:ip:icmp:data 198.18.0.1 198.18.0.2 4");
    Ok(())
}

#[test]
fn a_tun_device_gives_bare_ip() -> Test {
    needs_root!("ip", "tshark", "ping", "/usr/bin/python3");
    let inside = Namespace::new()?;
    // A TUN device has carrier only while a program has it open.
    let holder = "import fcntl, struct, time; tun = open('/dev/net/tun', 'rb'); \
                  fcntl.ioctl(tun, 0x400454ca, struct.pack('16sH', b'tun0', 0x1001)); time.sleep(60)";
    let _holder = Process::spawn(inside.command("/usr/bin/python3").args(["-c", holder]))?;
    wait_until("the device", || inside.output("ip link set tun0 up").is_ok())?;
    inside.output("ip address add 198.18.0.1/24 dev tun0")?;
    let folder = Folder::new();
    let file = folder.file("tun.pcapng");
    let capture = start(&inside, &format!("capture tun0,filter=icmp -w {file} --count 1"))?;
    assert!(inside.output("ping -c 1 -W 0.1 198.18.0.2").is_err());
    summary(capture.wait()?)?;
    assert_eq!(read(&inside, &file)?, ["raw:ip:icmp:data 198.18.0.1 198.18.0.2"]);

    let bridge = spawn_under(&inside, "", "bridge any null:")?.wait()?;
    assert_has(&refusal(bridge), "it can only be captured from");
    Ok(())
}
